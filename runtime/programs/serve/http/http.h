/* The HTTP side: a thread for each connection, which waits on its job and watches its socket. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_HTTP_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_HTTP_H

#include "runtime/programs/serve/http/access.h"
#include "runtime/programs/serve/http/connections.h"
#include "runtime/programs/serve/http/exchange.h"

/* The memory of one connection: its thread's stack as far as that is used, and libmicrohttpd's buffer. */
enum { CONNECTION_BYTES = 96 << 10 };

typedef struct {
    Access access;
    Connections connections;
    Service *service;

    int listener; /* -1 until http_listen */
    char url[128];
    struct MHD_Daemon *daemon;
    atomic_int calls; /* in flight */
} HttpServer;

/* These return an exit status. Clients that connect after the first call wait until the second. */
int http_listen(HttpServer *http, const char *host, unsigned port);
int http_start(HttpServer *http);
/* Stops serving, after giving the last responses a moment to leave. No job may be running. */
void http_stop(HttpServer *http);

#endif
