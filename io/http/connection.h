/* One request and its answer, through libcurl: the headers, the checks on the body, and the waiting. */
#ifndef IO_HTTP_CONNECTION_H
#define IO_HTTP_CONNECTION_H

#include <stdatomic.h>

#include "io/http/http.h"

typedef struct Connection Connection;

/* What a server said in one exchange, beyond what HttpResponse passes on. */
typedef struct {
    bool at_hub;          /* it came from the endpoint itself, and not from a file server */
    const char *redirect; /* NULL if there is none; it lasts until the next exchange */
    double wait_seconds;  /* how long the server asks us to stay away; 0 if it does not say */
    uint64_t content_length;
    char etag[HEADER_WORD_BYTES], error_text[256];
} HttpAnswer;

/* One HttpRequest, through all its redirects and attempts. */
typedef struct {
    const HttpRequest *request;
    HttpResponse *response;
    uint64_t position;         /* of the next byte wanted */
    double first_byte_seconds; /* how long the next exchange waits for a body to begin */
    bool hurried;              /* see http_hurry */
    bool without_token;
    bool retry;              /* the last failure may pass, so another attempt is worth making */
    atomic_bool *noted_slow; /* the user has been told that the hub is slow */
    HttpAnswer answer;       /* the latest */
} Transfer;

/* The settings and the observer must outlive the connection. Close it on failure too. */
Status connection_open(const HubSettings *settings, const Observer *observer, Connection **out);
void connection_close(Connection *connection);
/* Asks `url` for what the transfer still lacks. A redirect or a refusal does not count as a failure here. */
Status connection_exchange(Connection *connection, Transfer *transfer, const char *url);

#endif
