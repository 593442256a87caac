// Turns the Markdown inside a paragraph into DOM nodes: code, emphasis, links and line breaks.
// HTML stays text, an image becomes a link to it, and a link may lead only to http, https or mailto.

import {create} from "./dom.js";

const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
const ENTITIES = {amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0"};
// No more emphasis than this may be open at once. That bounds both the search for an opener and the tree's depth.
const MAX_OPEN_RUNS = 32;

// The lengths are bounded so that a text full of unclosed brackets does not take quadratic time.
const LABEL = /(?<label>(?:\\.|[^[\]\\]|\[[^[\]]{0,200}\]){0,1000})/.source;
const TARGET = /(?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})/.source;
const TOKEN = [
  /\\(?<escaped>[!-/:-@[-`{-~])/.source,
  /(?<lineBreak>\\?\n)/.source,
  /(?<ticks>`+)/.source,
  /&(?<entity>amp|lt|gt|quot|apos|nbsp);/.source,
  `!?\\[${LABEL}\\]\\(${TARGET}(?: +"[^"]{0,200}")?\\)`,
  /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/.source,
  /\b(?<bare>https?:\/\/(?:[^\s<>()"`*]|\([^\s<>()]*\))*(?:[\w/=#-]|\([^\s<>()]*\)))/.source,
  /(?<run>\*+|_+|~~+)/.source,
].join("|");

// Returns a link, or null if the address is not a whole URL with an allowed protocol.
function createLink(address, children) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!LINK_PROTOCOLS.includes(url.protocol)) return null;
  return create("a", {href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer"}, children);
}

// Returns the code span whose opening backticks end at `start`, and where it ends. Returns null if it is not closed.
function readCodeSpan(text, start, ticks) {
  const closing = new RegExp(`(?<!\`)\`{${ticks.length}}(?!\`)`, "g");
  closing.lastIndex = start;
  const found = closing.exec(text);
  if (!found) return null;
  let code = text.slice(start, found.index).replaceAll("\n", " ");
  if (code.startsWith(" ") && code.endsWith(" ") && code.trim()) code = code.slice(1, -1);
  return {node: create("code", {}, [code]), end: closing.lastIndex};
}

// Decides from its neighbours whether a run of *, _ or ~ can open or close emphasis, by CommonMark's rules.
function describeRun(text, start, run) {
  const isSpace = character => /\s/.test(character);
  const isPunctuation = character => /[\p{P}\p{S}]/u.test(character);
  const isWord = character => !isSpace(character) && !isPunctuation(character);
  const before = text[start - 1] ?? " ";
  const after = text[start + run.length] ?? " ";
  let opens = !isSpace(after) && (isWord(after) || !isWord(before));
  let closes = !isSpace(before) && (isWord(before) || !isWord(after));
  if (run[0] === "_") {
    // Underscores inside a word, as in snake_case, are only text.
    opens &&= !isWord(before);
    closes &&= !isWord(after);
  }
  return {mark: run[0], length: run.length, unused: run.length, opens, closes};
}

function runsMatch(opener, closer) {
  if (opener.mark !== closer.mark) return false;
  if (opener.mark === "~") return opener.unused >= 2 && closer.unused >= 2;
  // CommonMark's "rule of three" keeps the inner marks of *a**b**c* from closing the outer one.
  const ambiguous = opener.closes || closer.opens;
  return !ambiguous || (opener.length + closer.length) % 3 !== 0 || closer.length % 3 === 0;
}

// Adds a run to `nodes`. If it closes one of `openers`, the nodes since that one are wrapped in an element.
function addRun(run, nodes, openers) {
  while (run.closes && run.unused > 0) {
    const index = openers.findLastIndex(opener => runsMatch(opener, run));
    if (index < 0) break;
    const opener = openers[index];
    const used = Math.min(2, opener.unused, run.unused);
    let tag = used === 2 ? "strong" : "em";
    if (run.mark === "~") tag = "s";
    const inside = nodes.splice(opener.position + 1);
    nodes.push(create(tag, {}, inside));
    run.unused -= used;
    opener.unused -= used;
    nodes[opener.position] = opener.mark.repeat(opener.unused);
    openers.length = opener.unused > 0 ? index + 1 : index;
  }
  if (run.opens && run.unused > 0 && run.length <= MAX_OPEN_RUNS && openers.length < MAX_OPEN_RUNS)
    openers.push({...run, position: nodes.length});
  nodes.push(run.mark.repeat(run.unused));
}

// Returns a list of nodes and strings. Inside a link, further links stay text.
export function renderInline(text, insideLink = false) {
  const nodes = [];
  const openers = [];
  const tokens = new RegExp(TOKEN, "g");
  let position = 0;
  for (let match = tokens.exec(text); match; match = tokens.exec(text)) {
    const {escaped, lineBreak, ticks, entity, label, target, bracketed, bare, run} = match.groups;
    nodes.push(text.slice(position, match.index));
    if (escaped) {
      nodes.push(escaped);
    } else if (lineBreak) {
      nodes.push(create("br"), "\n");
    } else if (entity) {
      nodes.push(ENTITIES[entity]);
    } else if (run) {
      addRun(describeRun(text, match.index, run), nodes, openers);
    } else if (ticks) {
      const span = readCodeSpan(text, tokens.lastIndex, ticks);
      nodes.push(span?.node ?? ticks);
      if (span) tokens.lastIndex = span.end;
    } else if (insideLink) {
      nodes.push(match[0]);
    } else {
      const address = target ?? bracketed ?? bare;
      nodes.push(createLink(address, label ? renderInline(label, true) : [address]) ?? match[0]);
    }
    position = tokens.lastIndex;
  }
  nodes.push(text.slice(position));
  return nodes;
}
