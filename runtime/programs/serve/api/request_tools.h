/* The tools that a request offers. Models know only functions, so a tool that takes free text becomes a
 * function of one string, named "input". */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REQUEST_TOOLS_H
#define RUNTIME_PROGRAMS_SERVE_API_REQUEST_TOOLS_H

#include "runtime/programs/serve/api/request.h"

/* Both read "name", "description" and "strict" from `tool`. `name` may be NULL, or replaces the tool's own.
 */
void request_add_tool(Request *request, const json_t *tool, const char *name, json_t *parameters);
/* `grammar` has a "syntax" and a "definition", or is NULL. */
void request_add_custom_tool(Request *request, const json_t *tool, const char *name, const json_t *grammar);
/* Remembers how the API knows the tool that the model knows as `flat`. */
void request_note_origin(Request *request, const char *flat, const char *space, const char *name,
                         bool custom);

void request_choose_tool(Request *request, const char *name);
/* Reads the "mode" from `choice`. The tools follow one by one. */
void request_start_allowed_tools(Request *request, const json_t *choice);
void request_allow_tool(Request *request, const char *name);

#endif
