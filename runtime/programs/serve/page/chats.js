// The stored chats. Each has a key of its own, so that tabs with different chats do not overwrite each other.
//
// A chat is {id, updated, revision, messages}. A message is {role, content}, and a reply also has
// {reasoning_content, model, timings, ending, error}. `ending` is the API's finish_reason, or "unfinished".

import {create} from "./dom.js";
import * as storage from "./storage.js";

const KEY_PREFIX = "chat.";
const TITLE_LENGTH = 80;

function randomId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

export function createChat() {
  return {id: randomId(), updated: Date.now(), revision: null, messages: []};
}

// Returns null if there is no such chat, or if what is stored is not a chat.
export function loadChat(id) {
  const chat = storage.load(KEY_PREFIX + id);
  const valid = Array.isArray(chat?.messages) && chat.messages.every(message => typeof message?.content === "string");
  return valid ? chat : null;
}

// Returns all chats, the latest first.
export function listChats() {
  const ids = storage.listKeys().filter(key => key.startsWith(KEY_PREFIX)).map(key => key.slice(KEY_PREFIX.length));
  return ids.map(loadChat).filter(chat => chat).sort((a, b) => b.updated - a.updated);
}

// If another tab has changed the chat since this one read it, the chat gets a new id, so that both versions are kept.
export function saveChat(chat) {
  const stored = loadChat(chat.id);
  if (stored && stored.revision !== chat.revision) chat.id = randomId();
  chat.revision = randomId();
  chat.updated = Date.now();
  storage.save(KEY_PREFIX + chat.id, chat);
}

export function deleteChat(id) {
  storage.remove(KEY_PREFIX + id);
}

export function chatTitle(chat) {
  return chat.messages[0]?.content.trim().slice(0, TITLE_LENGTH) || "Empty chat";
}

// Hands all chats to the user as a JSON file, including those that could not be stored.
export function downloadChats() {
  const file = new Blob([JSON.stringify(listChats(), null, 2)], {type: "application/json"});
  const href = URL.createObjectURL(file);
  create("a", {href, download: "offload-chats.json"}).click();
  URL.revokeObjectURL(href);
}
