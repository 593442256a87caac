// Keeps JSON values in the browser's localStorage. A value that cannot be stored, because the storage is full or
// turned off, stays in memory. A warning is shown until it has been stored, and the browser asks before leaving.

import {byId} from "./dom.js";

const PREFIX = "offload.";
const unsaved = new Map(); // from a key to its JSON

// Returns the value under the key, or null if there is none that can be read.
export function load(key) {
  try {
    return JSON.parse(unsaved.get(key) ?? localStorage.getItem(PREFIX + key));
  } catch {
    return null;
  }
}

export function listKeys() {
  let stored = [];
  try {
    stored = Object.keys(localStorage).filter(key => key.startsWith(PREFIX)).map(key => key.slice(PREFIX.length));
  } catch {
    // The storage is turned off. The first save will say so.
  }
  return [...new Set([...stored, ...unsaved.keys()])];
}

function storeUnsaved() {
  for (const [key, json] of unsaved) {
    try {
      localStorage.setItem(PREFIX + key, json);
      unsaved.delete(key);
    } catch {
      // The value stays unsaved, and is tried again after the next change.
    }
  }
  byId("unsaved").hidden = unsaved.size === 0;
}

export function save(key, value) {
  unsaved.set(key, JSON.stringify(value));
  storeUnsaved();
}

export function remove(key) {
  unsaved.delete(key);
  try {
    localStorage.removeItem(PREFIX + key);
  } catch {
    // The storage is turned off, so the value was only in memory.
  }
  storeUnsaved();
}

window.addEventListener("beforeunload", event => {
  if (unsaved.size > 0) event.preventDefault();
});
