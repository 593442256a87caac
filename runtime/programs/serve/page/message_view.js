// Draws one message of a chat, with its buttons. A user's text is shown as it was typed, and a reply as Markdown.

import {button, copyButton, create, updateChildren} from "./dom.js";
import {renderMarkdown} from "./markdown.js";
import {formatSpeed} from "./status.js";

const ENDING_NOTES = {
  length: "The reply was cut at the token limit or the end of the context.",
  unfinished: "The reply was stopped before its end.",
};

// Returns the element for a message without its buttons, as it looks while a reply is being written.
export function createMessageView(message) {
  if (message.role === "user")
    return create("article", {className: "user"}, [create("div", {className: "text"}, [message.content])]);
  const view = create("article", {className: "assistant"}, [
    create("details", {}, [create("summary", {}, ["Thinking"]), create("div", {className: "reasoning"})]),
    create("div", {className: "text"}),
  ]);
  updateReplyView(view, message);
  return view;
}

export function updateReplyView(view, reply) {
  view.querySelector("details").hidden = !reply.reasoning_content;
  view.querySelector(".reasoning").textContent = reply.reasoning_content;
  updateChildren(view.querySelector(".text"), renderMarkdown(reply.content));
}

// Shows a text box in place of the message, until the user saves or cancels.
function openEditor(view, message, onEdit) {
  const shown = [...view.children];
  const box = create("textarea", {className: "editor", value: message.content, ariaLabel: "Edited message"});
  const saveLabel = message.role === "user" ? "Send, replacing what follows" : "Save";
  const save = () => {
    if (box.value.trim()) onEdit(box.value);
  };
  view.replaceChildren(box, create("div", {className: "buttons"}, [
    button(saveLabel, "primary save changes-chat", save),
    button("Cancel", "cancel", () => view.replaceChildren(...shown)),
  ]));
  box.focus();
  view.scrollIntoView({block: "nearest"});
}

// Adds what a message has once it is over: how it ended, its buttons and its speed. `onRegenerate` may be null.
export function finishMessageView(view, message, onEdit, onRegenerate) {
  if (message.error) view.append(create("div", {className: "error", role: "alert"}, [message.error]));
  else if (ENDING_NOTES[message.ending]) view.append(create("div", {className: "note"}, [ENDING_NOTES[message.ending]]));

  const actions = create("div", {className: "actions"});
  if (message.content) {
    actions.append(copyButton(message.content));
    actions.append(button("Edit", "quiet edit changes-chat", () => openEditor(view, message, onEdit)));
  }
  if (onRegenerate) actions.append(button("Regenerate", "quiet regenerate changes-chat", onRegenerate));
  if (message.timings?.predicted_n > 1) {
    const {predicted_n: tokens, predicted_per_second: speed} = message.timings;
    const figures = `${tokens.toLocaleString()} tokens · ${formatSpeed(speed)} tokens/s`;
    actions.append(create("span", {className: "figures", title: message.model}, [figures]));
  }
  view.append(actions);
}
