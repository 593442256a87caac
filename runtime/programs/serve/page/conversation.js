// The open chat: its messages on the screen, sending, editing and regenerating, and the context meter.
//
// One reply is written at a time. It goes on while another chat is open, since a slow model may need minutes for it.

import {streamChat} from "./api.js";
import {createChat, loadChat, saveChat} from "./chats.js";
import {byId, create, showText} from "./dom.js";
import {createMessageView, finishMessageView, updateReplyView} from "./message_view.js";
import {hideProgress, showProgress, showWaiting} from "./progress.js";
import {buildRequest} from "./settings.js";

// A growing reply is stored this often, and when the page closes.
const SAVE_INTERVAL_MS = 2000;
// The log follows a growing reply unless the user has scrolled further than this from its end.
const FOLLOW_DISTANCE_PX = 40;

const log = byId("log");
let chat = createChat();
let running = null; // {chat, reply, view, controller, deleted} while a reply is being written
let contextSize = 0;
let redrawRequested = false;

export function openChatId() {
  return chat.id;
}

// The address names the open chat, so that a reload returns to it. main.js redraws the list of chats on this event.
function announceChange() {
  history.replaceState(null, "", chat.messages.length > 0 ? `#${chat.id}` : location.pathname);
  document.dispatchEvent(new Event("chatschange"));
}

function showContext() {
  const timings = chat.messages.findLast(message => message.timings)?.timings;
  const used = timings ? timings.cache_n + timings.prompt_n + timings.predicted_n : 0;
  byId("context").hidden = contextSize === 0;
  if (contextSize === 0) return;
  byId("context-meter").value = used / contextSize;
  showText("context-text", `Context: ${used.toLocaleString()} of ${contextSize.toLocaleString()} tokens`);
}

export function setContextSize(tokens) {
  contextSize = tokens;
  showContext();
}

function keepingEndInView(change) {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_DISTANCE_PX;
  change();
  if (following) log.scrollTop = log.scrollHeight;
}

function addButtons(view, index) {
  const message = chat.messages[index];
  const isLast = index === chat.messages.length - 1;
  finishMessageView(view, message, content => editMessage(index, content), isLast ? regenerate : null);
}

function showMessages() {
  log.replaceChildren();
  chat.messages.forEach((message, index) => {
    const view = createMessageView(message);
    if (message === running?.reply) running.view = view;
    else addButtons(view, index);
    log.append(view);
  });
  showContext();
}

// Opens a stored chat, or a new one if there is none with this id.
export function openChat(id) {
  chat = running?.chat.id === id ? running.chat : loadChat(id) ?? createChat();
  showMessages();
  log.scrollTop = log.scrollHeight;
  announceChange();
}

// Shows what another tab has added to the open chat, unless that would discard something here.
export function reloadChat() {
  const stored = loadChat(chat.id);
  if (!stored || stored.revision === chat.revision || running?.chat === chat || log.querySelector(".editor")) return;
  chat = stored;
  keepingEndInView(showMessages);
}

// Must be called when a chat is deleted, so that a reply that is being written does not store it again.
export function forgetChat(id) {
  if (running?.chat.id === id) {
    running.deleted = true;
    running.controller.abort();
  }
  if (chat.id === id) openChat(null);
}

function saveRunning() {
  if (running && !running.deleted) saveChat(running.chat);
}

// Chunks can come faster than the screen changes, so the reply is drawn at most once a frame.
function requestRedraw() {
  if (redrawRequested) return;
  redrawRequested = true;
  requestAnimationFrame(() => {
    redrawRequested = false;
    if (running?.chat !== chat) return;
    keepingEndInView(() => updateReplyView(running.view, running.reply));
    showContext();
  });
}

function addChunk(reply, chunk) {
  const {delta, finish_reason} = chunk.choices[0];
  reply.content += delta.content ?? "";
  reply.reasoning_content += delta.reasoning_content ?? "";
  reply.model = chunk.model;
  if (finish_reason) reply.ending = finish_reason;
  // Until the first token, the timings cover only a part of the prompt.
  if (chunk.timings?.predicted_n > 0) reply.timings = chunk.timings;
  if (chunk.prompt_progress) showProgress(chunk.prompt_progress);
  if (reply.content || reply.reasoning_content) hideProgress();
  requestRedraw();
}

function showBusy(busy) {
  log.classList.toggle("busy", busy);
  showText("send", busy ? "Stop" : "Send");
  if (busy) showWaiting();
  else hideProgress();
}

// Asks for a reply to `messages`, which become the open chat's. If `fallback` is given, the chat returns to those
// messages when no text arrives, so that a failed attempt does not cost the reply that it was to replace.
async function generate(messages, fallback = null) {
  const reply = {role: "assistant", content: "", reasoning_content: "", ending: "unfinished"};
  chat.messages = [...messages, reply];
  running = {chat, reply, view: null, controller: new AbortController(), deleted: false};
  showBusy(true);
  saveRunning();
  openChat(chat.id);

  const saver = setInterval(saveRunning, SAVE_INTERVAL_MS);
  try {
    for await (const chunk of streamChat(buildRequest(messages), running.controller.signal)) addChunk(reply, chunk);
  } catch (error) {
    if (error.name !== "AbortError") reply.error = error.message;
  }
  clearInterval(saver);

  const restoring = fallback && !reply.content && !reply.reasoning_content;
  if (restoring) running.chat.messages = fallback;
  saveRunning();
  const {chat: answered, view} = running;
  running = null;
  keepingEndInView(() => {
    showBusy(false);
    if (answered !== chat) return;
    if (restoring) {
      showMessages();
      if (reply.error) log.lastChild.append(create("div", {className: "error", role: "alert"}, [reply.error]));
    } else {
      updateReplyView(view, reply);
      addButtons(view, chat.messages.length - 1);
      showContext();
    }
  });
  announceChange();
}

function regenerate() {
  if (running) return;
  generate(chat.messages.slice(0, -1), chat.messages.at(-1).content ? chat.messages : null);
}

// An edited question is asked again, and replaces all that followed it. An edited reply is only stored.
function editMessage(index, content) {
  if (running) return;
  const message = chat.messages[index];
  if (message.role === "user") {
    generate([...chat.messages.slice(0, index), {role: "user", content}]);
    return;
  }
  Object.assign(message, {content, ending: "stop", error: undefined});
  saveChat(chat);
  showMessages();
  announceChange();
}

function sendTyped() {
  const box = byId("message");
  if (running || !box.value.trim()) return;
  generate([...chat.messages, {role: "user", content: box.value}]);
  box.value = "";
}

export function setUpConversation() {
  byId("composer").onsubmit = event => {
    event.preventDefault();
    if (running) running.controller.abort();
    else sendTyped();
  };
  byId("message").onkeydown = event => {
    // A touch keyboard has no Shift+Enter, so there Enter begins a new line.
    const touch = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch) return;
    event.preventDefault();
    sendTyped();
  };
  window.addEventListener("pagehide", saveRunning);
}
