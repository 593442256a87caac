/* A model's chat template: a conversation in, the prompt that the model was trained on out. A loaded
 * template never changes, so any number of threads may render with one at once. */
#ifndef RUNTIME_TEXT_JINJA_CHAT_TEMPLATE_H
#define RUNTIME_TEXT_JINJA_CHAT_TEMPLATE_H

#include "runtime/text/jinja/jinja.h"
#include "runtime/text/tokenizer/tokenizer.h"

typedef struct ChatTemplate ChatTemplate;

/* These two return STATUS_NOT_FOUND if the model has no template. A template that does not parse still loads,
 * and fails when it is rendered. No reference to `metadata` is kept. */
Status chat_template_from_gguf(const json_t *metadata, ChatTemplate **chat);
Status chat_template_from_folder(Folder *folder, ChatTemplate **chat);
/* Loads a template that the user supplies, and reports a syntax error at once. `name` is for messages. */
Status chat_template_from_text(const char *text, const char *name, ChatTemplate **chat);
void chat_template_destroy(ChatTemplate *chat);

/* Returns the Jinja source of the default template. */
const char *chat_template_source(const ChatTemplate *chat);
/* Returns whether the text appears in the source of the default template or of the one for tools. */
bool chat_template_mentions(const ChatTemplate *chat, const char *text);
/* Returns whether a variable of this name holds a special token, and so may spell control tokens. */
bool chat_names_token(const char *name);

/* `request` holds the template's variables: "messages", and any of "tools", "documents",
 * "add_generation_prompt", "enable_thinking" and so on. The tokenizer, which may be NULL here, supplies
 * bos_token and eos_token. A conversation that the template refuses is STATUS_INVALID. The output says
 * which bytes came from the request. `now` is as for jinja_render. */
Status chat_render(const ChatTemplate *chat, const Tokenizer *tokenizer, const json_t *request, int64_t now,
                   JinjaOutput *output);
/* Renders the request and encodes the text. Only the template itself can spell a control token. No BOS is
 * added, since that is up to the template. The caller frees *ids. */
Status chat_encode(const ChatTemplate *chat, const Tokenizer *tokenizer, const json_t *request, int32_t **ids,
                   size_t *count);

#endif
