// The settings dialog and the model picker, and the request that they make of a chat.

import {getJson} from "./api.js";
import {byId, create} from "./dom.js";
import * as storage from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const picker = byId("model");

// Returns the text of each field, by its name.
function savedSettings() {
  return storage.load("settings") ?? {};
}

export function setUpSettings() {
  byId("show-settings").onclick = () => {
    const settings = savedSettings();
    for (const field of fields) field.value = settings[field.name] ?? "";
    dialog.showModal();
  };
  byId("cancel-settings").onclick = () => dialog.close();
  form.onsubmit = () => storage.save("settings", Object.fromEntries(new FormData(form)));
  picker.addEventListener("change", () => storage.save("model", picker.value));
}

// Fills the picker from the server's list. It shows the user's last choice if that is offered, or else the loaded model.
export async function listModels(loadedModel) {
  const names = (await getJson("v1/models")).data.map(model => model.id);
  const choice = [picker.value, storage.load("model"), loadedModel].find(name => names.includes(name));
  picker.replaceChildren(...names.map(name => create("option", {value: name, selected: name === choice}, [name])));
  picker.hidden = false;
}

// Returns the members of a request for the reply that follows these messages.
export function buildRequest(messages) {
  const settings = savedSettings();
  const request = {messages: []};
  if (picker.value) request.model = picker.value;
  for (const {name, type} of fields) {
    const text = settings[name];
    if (!text) continue;
    if (name === "system") request.messages.push({role: "system", content: text});
    else if (name === "enable_thinking") request[name] = text === "true";
    else request[name] = type === "number" ? Number(text) : text;
  }
  // A reply that failed or was stopped before any text is shown in the chat, but the model is not told of it.
  for (const {role, content, reasoning_content} of messages)
    if (content) request.messages.push({role, content, reasoning_content});
  return request;
}
