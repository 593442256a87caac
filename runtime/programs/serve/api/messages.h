/* Builds a request's messages from whichever API's parts. Each call adds to the message last started. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_MESSAGES_H
#define RUNTIME_PROGRAMS_SERVE_API_MESSAGES_H

#include "runtime/programs/serve/api/request.h"

void message_start(Request *request, const char *role);
/* Starts a message only if the current one has another role. */
void message_continue(Request *request, const char *role);
void message_start_result(Request *request, json_t *call_id);
void message_set_name(Request *request, json_t *name);
void message_end(Request *request);

/* Refuses a message of the user or the system that says nothing. */
void message_check_content(Request *request, const char *role, const json_t *content);
/* Adds a string, one part, or an array of parts. What is not text becomes a placeholder. NULL adds nothing.
 */
void message_add_content(Request *request, const json_t *content);
void message_add_reasoning(Request *request, const json_t *text);
/* The arguments are an object, or its text. */
void message_add_call(Request *request, json_t *id, const char *name, json_t *arguments);

/* Refuses text that is too long to be worth tokenizing, with an estimate of its tokens. Returns false. */
bool request_refuse_text(Request *request, size_t bytes);

#endif
