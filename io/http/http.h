/* Requests to the hub: redirects, retries, resuming, and what a refusal means. Connections stay open
 * between requests. One thread at a time may use an HttpClient. */
#ifndef IO_HTTP_HTTP_H
#define IO_HTTP_HTTP_H

#include <stddef.h>

#include "io/base/report.h"
#include "io/http/settings.h"

enum { URL_BYTES = 8192, HEADER_WORD_BYTES = 132 };
#define SIZE_UNKNOWN UINT64_MAX

typedef struct HttpClient HttpClient;

typedef enum {
    HTTP_HEAD,   /* follows redirects only until the file's id and size are known */
    HTTP_WHOLE,  /* a body of unknown size; a retry starts it again */
    HTTP_RESUME, /* from `offset` to the end of the file; starts again if the server ignores Range */
    HTTP_RANGE,  /* from `offset` to `end`; fails if the server ignores Range */
} HttpKind;

typedef struct {
    HttpKind kind;
    const char *url;
    uint64_t offset, end, file_size; /* offset < end; unused by HTTP_HEAD and HTTP_WHOLE */
    /* Gets consecutive pieces, never past `end`. A piece at offset 0 means that the body starts again. */
    Status (*write)(void *user, uint64_t offset, const void *data, size_t size);
    void *user;
    bool optional; /* there is another way if this fails, so retry less */
    /* An optional buffer of URL_BYTES. It keeps where the last redirect led, to go straight there next time.
     */
    char *shortcut;
} HttpRequest;

/* Filled in on failure too. What the server did not say is empty, or SIZE_UNKNOWN. */
typedef struct {
    long code;          /* 0 if no answer came */
    bool unreachable;   /* no connection could be made */
    bool range_ignored; /* an HTTP_RANGE request was answered with the whole file */
    char commit[HEADER_WORD_BYTES], id[HEADER_WORD_BYTES], error_code[HEADER_WORD_BYTES];
    uint64_t size;
    char next_page[URL_BYTES];
} HttpResponse;

/* The settings and the observer must outlive the client. */
Status http_open(const HubSettings *settings, const Observer *observer, HttpClient **out);
/* Opens one more connection to the same hub, for another thread. It must be closed before `first`. */
Status http_open_another(HttpClient *first, const Observer *observer, HttpClient **out);
void http_close(HttpClient *http);
/* A hurried client gives each request one attempt and a few seconds. Use it where the cache would also do. */
void http_hurry(HttpClient *http, bool hurried);

/* The error gives the cause and the remedy; the caller puts the model or file before it. */
Status http_fetch(HttpClient *http, const HttpRequest *request, HttpResponse *response);
/* Makes an optional HTTP_WHOLE request, into memory. The caller frees *text, which is NUL-terminated. */
Status http_fetch_text(HttpClient *http, const char *url, size_t limit, char **text, HttpResponse *response);

/* Sleeps, unless the observer cancels. */
Status hub_pause(const Observer *observer, double seconds);

#endif
