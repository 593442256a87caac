// Helpers for building the page. Strings always become text nodes: nothing here parses HTML, and the server's
// Content-Security-Policy makes the browser refuse any attempt to.

const COPIED_NOTICE_MS = 1500;

export function byId(id) {
  return document.getElementById(id);
}

// Leaves an unchanged text alone, so that a screen reader does not announce it again.
export function showText(id, text) {
  if (byId(id).textContent !== String(text)) byId(id).textContent = text;
}

// Returns a new element. `children` is a list of nodes and strings.
export function create(tag, properties = {}, children = []) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children) element.append(child);
  return element;
}

export function button(label, className, onclick) {
  return create("button", {type: "button", className, onclick}, [label]);
}

// This avoids navigator.clipboard, which a page lacks when it comes from another machine over plain HTTP.
function copyText(text) {
  const fill = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

export function copyButton(text) {
  return button("Copy", "quiet copy", ({target}) => {
    target.textContent = copyText(text) ? "Copied" : "Could not copy";
    setTimeout(() => { target.textContent = "Copy"; }, COPIED_NOTICE_MS);
  });
}

// Gives `parent` these children, but keeps the old ones that are equal. A selection or a scrolled code block then
// survives while a reply grows below it.
export function updateChildren(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    if (index >= old.length) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  for (const extra of old.slice(children.length)) extra.remove();
}
