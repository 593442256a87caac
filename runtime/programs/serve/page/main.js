// Starts the page, and owns what lies around the open chat: the list of chats and the header's buttons.

import {chatTitle, deleteChat, downloadChats, listChats} from "./chats.js";
import {forgetChat, openChat, openChatId, reloadChat, setContextSize, setUpConversation} from "./conversation.js";
import {button, byId, create} from "./dom.js";
import {listModels, setUpSettings} from "./settings.js";
import {pollStatus} from "./status.js";

const panelButtons = document.querySelectorAll(".panel-button");

// Chooses what a narrow screen shows: "history", "chat" or "status". A wide screen shows all three.
function showPanel(name) {
  document.body.dataset.panel = name;
  for (const panelButton of panelButtons) panelButton.ariaPressed = String(panelButton.dataset.panel === name);
}

function switchToChat(id) {
  showPanel("chat");
  openChat(id);
}

function createHistoryRow(chat) {
  const title = chatTitle(chat);
  const remove = button("✕", "quiet delete", () => {
    if (!confirm(`Delete the chat "${title}"?`)) return;
    deleteChat(chat.id);
    forgetChat(chat.id);
    showHistory();
  });
  remove.ariaLabel = `Delete ${title}`;
  const className = chat.id === openChatId() ? "current" : "";
  return create("li", {className}, [button(title, "title", () => switchToChat(chat.id)), remove]);
}

function showHistory() {
  byId("history").replaceChildren(...listChats().map(createHistoryRow));
}

for (const panelButton of panelButtons) {
  const name = panelButton.dataset.panel;
  panelButton.onclick = () => showPanel(document.body.dataset.panel === name ? "chat" : name);
}
byId("new-chat").onclick = () => {
  switchToChat(null);
  byId("message").focus();
};
byId("download").onclick = downloadChats;
byId("download-unsaved").onclick = downloadChats;
document.addEventListener("chatschange", showHistory);
window.addEventListener("hashchange", () => switchToChat(location.hash.slice(1)));
// The browser sends this event when another tab has changed the storage.
window.addEventListener("storage", () => {
  reloadChat();
  showHistory();
});

setUpSettings();
setUpConversation();
openChat(location.hash.slice(1));
pollStatus(async (status, isNewConnection) => {
  if (isNewConnection) await listModels(status.model);
  setContextSize(status.context);
});
