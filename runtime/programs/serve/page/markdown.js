// Turns Markdown into DOM nodes: CommonMark's blocks, and GitHub's tables. A line break in a paragraph is kept.
//
// Each read function looks at the block that may begin at lines[start]. It returns {node, end}, where `end` is the
// first line after the block, or null if the block is of another kind.

import {copyButton, create} from "./dom.js";
import {renderInline} from "./markdown_inline.js";

// Lists and quotes that are nested deeper than this stay text, so that no reply can overflow the stack.
const MAX_DEPTH = 16;
const TAB_WIDTH = 4;
const CODE_INDENT = 4;

const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^ {0,3}(?:=+|-+)\s*$/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(?<indent> {0,3})(?<number>\d{1,9}(?=[.)]))?(?<mark>(?<=\d)[.)]|[-+*])(?<gap> {1,4}(?! )|[ \t]|$)/;

function isBlank(line) {
  return line.trim() === "";
}

function indentOf(line) {
  let column = 0;
  for (const character of line) {
    if (character === " ") column++;
    else if (character === "\t") column += TAB_WIDTH - column % TAB_WIDTH;
    else break;
  }
  return column;
}

// Removes up to `columns` of indentation. Tabs beyond that are kept, since they matter in code.
function removeIndent(line, columns) {
  let length = 0;
  while (/[ \t]/.test(line.charAt(length)) && indentOf(line.slice(0, length)) < columns) length++;
  const excess = Math.max(0, indentOf(line.slice(0, length)) - columns);
  return " ".repeat(excess) + line.slice(length);
}

// Returns whether the line is more text for a paragraph above it, and not blank or the start of another block.
function continuesParagraph(line) {
  return !isBlank(line) && ![FENCE, HEADING, RULE, QUOTE, ITEM].some(pattern => pattern.test(line));
}

function createCodeBlock(lines, language) {
  const code = lines.join("\n");
  return create("div", {className: "code"}, [
    create("div", {className: "code-bar"}, [create("span", {}, [language]), copyButton(code)]),
    create("pre", {}, [create("code", {}, [code])]),
  ]);
}

// A fence that is not closed, as in a reply that is still being written, runs to the end.
function readFence(lines, start) {
  const match = FENCE.exec(lines[start]);
  if (!match) return null;
  const [, indent, fence, language] = match;
  const closing = new RegExp(`^ {0,3}${fence[0]}{${fence.length},}\\s*$`);
  let end = start + 1;
  while (end < lines.length && !closing.test(lines[end])) end++;
  const code = lines.slice(start + 1, end).map(line => removeIndent(line, indent.length));
  return {node: createCodeBlock(code, language), end: end + 1};
}

function readIndentedCode(lines, start) {
  if (indentOf(lines[start]) < CODE_INDENT) return null;
  let end = start;
  while (end < lines.length && (isBlank(lines[end]) || indentOf(lines[end]) >= CODE_INDENT)) end++;
  while (isBlank(lines[end - 1])) end--;
  return {node: createCodeBlock(lines.slice(start, end).map(line => removeIndent(line, CODE_INDENT)), ""), end};
}

function readHeading(lines, start) {
  const match = HEADING.exec(lines[start]);
  if (!match) return null;
  const title = lines[start].slice(match[0].length).trim().replace(/\s#+$/, "");
  return {node: create(`h${match[1].length}`, {}, renderInline(title)), end: start + 1};
}

function readRule(lines, start) {
  return RULE.test(lines[start]) ? {node: create("hr"), end: start + 1} : null;
}

function readQuote(lines, start, depth) {
  if (depth >= MAX_DEPTH || !QUOTE.test(lines[start])) return null;
  const inside = [];
  for (let index = start; index < lines.length; index++) {
    const line = lines[index];
    if (!QUOTE.test(line) && (isBlank(inside.at(-1)) || !continuesParagraph(line))) break;
    inside.push(line.replace(QUOTE, ""));
  }
  return {node: create("blockquote", {}, readBlocks(inside, depth + 1).nodes), end: start + inside.length};
}

// Returns the lines of the list item at lines[start], without its marker, its indentation or blank lines at its end.
function itemLines(lines, start) {
  const marker = ITEM.exec(lines[start])[0];
  const width = marker.endsWith(" ") ? marker.length : marker.trimEnd().length + 1;
  const inside = [lines[start].slice(marker.length)];
  for (let index = start + 1; index < lines.length; index++) {
    const line = lines[index];
    if (isBlank(line) || indentOf(line) >= width) inside.push(removeIndent(line, width));
    else if (!isBlank(inside.at(-1)) && continuesParagraph(line)) inside.push(line);
    else break;
  }
  while (inside.length > 1 && isBlank(inside.at(-1))) inside.pop();
  return inside;
}

function readList(lines, start, depth) {
  const first = ITEM.exec(lines[start])?.groups;
  if (depth >= MAX_DEPTH || !first) return null;
  const items = [];
  let spaced = false;
  let end = start;
  let next = start;
  while (next < lines.length && ITEM.exec(lines[next])?.groups.mark === first.mark && !RULE.test(lines[next])) {
    const inside = itemLines(lines, next);
    const item = readBlocks(inside, depth + 1);
    items.push(item.nodes);
    spaced ||= item.spaced || next > end;
    end = next + inside.length;
    next = end;
    while (next < lines.length && isBlank(lines[next])) next++;
  }
  const list = create(first.number ? "ol" : "ul");
  if (first.number && Number(first.number) !== 1) list.start = Number(first.number);
  // A list without blank lines is set tight: its items hold their text without paragraphs.
  const unwrap = node => node.tagName === "P" ? [...node.childNodes] : [node];
  for (const nodes of items) list.append(create("li", {}, spaced ? nodes : nodes.flatMap(unwrap)));
  return {node: list, end};
}

function splitCells(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inner.split(/(?<!\\)\|/).map(cell => cell.trim().replaceAll("\\|", "|"));
}

// A table begins with a row of titles, above a row such as |:--|--:| with as many cells.
function startsTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const dashes = splitCells(lines[start + 1]);
  return dashes.every(cell => /^:?-+:?$/.test(cell)) && dashes.length === splitCells(lines[start]).length;
}

function alignmentOf(dashes) {
  if (!dashes.endsWith(":")) return "left";
  return dashes.startsWith(":") ? "center" : "right";
}

function readTable(lines, start) {
  if (!startsTable(lines, start)) return null;
  const alignments = splitCells(lines[start + 1]).map(alignmentOf);
  // Cells beyond the titles are shown too, so that no text of a reply is hidden.
  const createRow = (line, tag) => create("tr", {}, splitCells(line).map(
    (cell, column) => create(tag, {className: alignments[column] ?? "left"}, renderInline(cell))));
  let end = start + 2;
  while (end < lines.length && continuesParagraph(lines[end])) end++;
  const table = create("table", {}, [
    create("thead", {}, [createRow(lines[start], "th")]),
    create("tbody", {}, lines.slice(start + 2, end).map(line => createRow(line, "td"))),
  ]);
  return {node: create("div", {className: "table"}, [table]), end};
}

// A paragraph that is underlined with = or - is a heading.
function readParagraph(lines, start) {
  let end = start + 1;
  while (end < lines.length && continuesParagraph(lines[end]) && !UNDERLINE.test(lines[end]) && !startsTable(lines, end))
    end++;
  const children = renderInline(lines.slice(start, end).map(line => line.trim()).join("\n"));
  if (end < lines.length && UNDERLINE.test(lines[end]))
    return {node: create(lines[end].includes("=") ? "h1" : "h2", {}, children), end: end + 1};
  return {node: create("p", {}, children), end};
}

// The first reader that accepts a line wins. The last accepts any.
const READERS = [readIndentedCode, readFence, readHeading, readRule, readQuote, readList, readTable, readParagraph];

// Returns the blocks' nodes, and whether a blank line stands between any two of them.
function readBlocks(lines, depth) {
  const nodes = [];
  let spaced = false;
  let position = 0;
  while (position < lines.length) {
    if (isBlank(lines[position])) {
      spaced ||= nodes.length > 0;
      position++;
      continue;
    }
    let block = null;
    for (const read of READERS) block ??= read(lines, position, depth);
    nodes.push(block.node);
    position = block.end;
  }
  return {nodes, spaced};
}

export function renderMarkdown(text) {
  return readBlocks(text.split(/\r\n?|\n/), 0).nodes;
}
