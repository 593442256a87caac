/* The server's paths, and the answers that need no job. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_ROUTES_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_ROUTES_H

#include "runtime/programs/serve/http/exchange.h"

typedef struct {
    const char *path; /* without "/v1". A final '*' stands for anything */
    const Api *api;   /* set if the route takes a body by POST; otherwise it takes GET */
    /* Writes the whole response, or sets the exchange's problem. NULL if the model writes it. */
    void (*answer)(Exchange *exchange, Blob *out);
    const char *content_type; /* NULL for JSON */
    bool keyless;
    bool needs_model; /* though it takes no body. Every route that takes one does */
    const char *file; /* the whole response, if the route is a file of the chat page */
} Route;

/* The files of the chat page, ending with a NULL path. The build writes this table with page/embed. */
extern const Route page_routes[];

/* Returns NULL if there is none. *rest receives what a '*' stood for, or NULL. */
const Route *route_find(const char *path, const char **rest);

#endif
