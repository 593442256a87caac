/* One request and its answer, through libcurl: the headers, the checks on the body, and the waiting. */
#ifndef IO_HTTP_CONNECTION_H
#define IO_HTTP_CONNECTION_H

#include "io/http/http.h"

typedef struct Connection Connection;

/* One HttpRequest, through all its redirects and attempts. */
typedef struct {
    const HttpRequest *request;
    HttpResponse *response;
    uint64_t position; /* of the next byte wanted */
    bool hurried;
    bool retry; /* the last failure may pass */
    bool noted_slow;
    struct Answer {           /* the latest */
        bool at_hub;          /* rather than from a file server */
        const char *redirect; /* NULL if there is none; lasts until the next exchange */
        double retry_after;   /* seconds; 0 if the server asks for none */
        uint64_t content_length;
        char etag[HEADER_WORD_BYTES], error_text[256];
    } answer;
} Transfer;

/* The settings and the observer must outlive it. Close it on failure too. */
Status connection_open(const HubSettings *settings, const Observer *observer, Connection **out);
void connection_close(Connection *connection);
/* Asks `url` for what the transfer still lacks. A redirect or a refusal is no failure here. */
Status connection_exchange(Connection *connection, Transfer *transfer, const char *url);

#endif
