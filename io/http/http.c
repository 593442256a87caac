#include "io/http/http.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/http/connection.h"

enum {
    MAX_REDIRECTS = 10,
    ATTEMPTS = 9,     /* in a row that bring nothing new; the pauses between them add up to a minute */
    FEW_ATTEMPTS = 3, /* for an optional request, and for a hub that has never answered */
    MAX_PAUSE_SECONDS = 300,
    CANCEL_POLL_MICROSECONDS = 50000,
};

struct HttpClient {
    const HubSettings *settings;
    const Observer *observer;
    Connection *connection;
    bool hurried, ever_answered;
};

Status hub_pause(const Observer *observer, double seconds) {
    double end = clock_seconds() + seconds;
    while (clock_seconds() < end) {
        TRY(observer_check(observer));
        usleep(CANCEL_POLL_MICROSECONDS);
    }
    return observer_check(observer);
}

static Status fail_refusal(const HubSettings *settings, Transfer *transfer) {
    const char *reason = transfer->response->error_code, *detail = transfer->answer.error_text;
    long code = transfer->response->code;
    const char *token_remedy = *settings->token ? "check that the access token is valid and may read it"
                                                : "set HF_TOKEN to an access token that may read it";
    if (strcmp(reason, "GatedRepo") == 0)
        return FAIL(STATUS_IO, "the model is gated: accept its terms at %s/%s, and %s", settings->endpoint,
                    settings->repository, token_remedy);
    if (code == 404 && strcmp(reason, "EntryNotFound") == 0)
        return FAIL(STATUS_NOT_FOUND, "no such file at %s", settings->endpoint);
    /* The hub does not let a stranger tell a private repository from a missing one. */
    if (transfer->answer.at_hub && (code == 401 || code == 403 || code == 404))
        return FAIL(code == 403 ? STATUS_IO : STATUS_NOT_FOUND,
                    "%s at %s: HTTP %ld%s; check the name, and if the model is private, %s",
                    code == 403 ? "access denied" : "not found", settings->endpoint, code, detail,
                    token_remedy);
    transfer->retry = code == 408 || code == 429 || (code >= 500 && code != 501);
    return FAIL(STATUS_IO, "%s answered HTTP %ld%s%s",
                transfer->answer.at_hub ? settings->endpoint : "the file server", code, detail,
                transfer->retry ? "; try again later" : "");
}

static Status finish_answer(const HttpClient *http, Transfer *transfer) {
    HttpResponse *response = transfer->response;
    const HttpRequest *request = transfer->request;
    if (response->code != 200 && response->code != 206)
        return fail_refusal(http->settings, transfer);
    if (request->kind == HTTP_HEAD) {
        /* A file server's own ETag may look like a SHA-256 without being the file's. */
        if (!*response->id && transfer->answer.at_hub)
            memcpy(response->id, transfer->answer.etag, sizeof response->id);
        if (response->size == SIZE_UNKNOWN)
            response->size = transfer->answer.content_length;
    } else if (request->kind != HTTP_WHOLE && transfer->position < request->end) {
        transfer->retry = true;
        return FAIL(STATUS_IO, "the server stopped at byte %" PRIu64 " of %" PRIu64, transfer->position,
                    request->end);
    }
    return STATUS_OK;
}

/* Redirects are followed here, not by libcurl, to decide who sees the token and to read their headers. */
static Status follow_redirects(HttpClient *http, Transfer *transfer, const char *start) {
    const HttpRequest *request = transfer->request;
    HttpResponse *response = transfer->response;
    char url[URL_BYTES];
    snprintf(url, sizeof url, "%s", start);
    *response = (HttpResponse){.size = SIZE_UNKNOWN};
    transfer->retry = false;
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        Status status = connection_exchange(http->connection, transfer, url);
        http->ever_answered |= response->code != 0;
        TRY(status);
        const char *target = transfer->answer.redirect;
        if (!target) {
            TRY(finish_answer(http, transfer));
            if (request->shortcut && hop > 0)
                memcpy(request->shortcut, url, sizeof url);
            return STATUS_OK;
        }
        if (request->kind == HTTP_HEAD && *response->id && response->size != SIZE_UNKNOWN)
            return STATUS_OK;
        if ((strncasecmp(target, "https://", 8) != 0 && strncasecmp(target, "http://", 7) != 0) ||
            snprintf(url, sizeof url, "%s", target) >= (int)sizeof url)
            return FAIL(STATUS_IO, "the server redirects to something that is not a usable web address");
    }
    return FAIL(STATUS_IO, "the server redirects in a circle");
}

static Status attempt(HttpClient *http, Transfer *transfer) {
    char *shortcut = transfer->request->shortcut;
    if (shortcut && *shortcut) {
        if (follow_redirects(http, transfer, shortcut) == STATUS_OK)
            return STATUS_OK;
        *shortcut = '\0'; /* signed addresses expire */
    }
    return follow_redirects(http, transfer, transfer->request->url);
}

static double pause_before_retry(double asked, int failures) {
    return fmin(MAX_PAUSE_SECONDS, asked > 0 ? asked : ldexp(0.25, failures - 1));
}

Status http_fetch(HttpClient *http, const HttpRequest *request, HttpResponse *response) {
    Transfer transfer = {
        .request = request, .response = response, .position = request->offset, .hurried = http->hurried};
    uint64_t furthest = request->offset;
    for (int failures = 1;; failures++) {
        Status status = attempt(http, &transfer);
        if (status == STATUS_OK || !transfer.retry || http->hurried)
            return status;
        if (request->kind != HTTP_WHOLE && transfer.position > furthest) {
            if (transfer.position == request->end)
                return STATUS_OK;
            furthest = transfer.position;
            failures = 1;
        }
        if (failures >= (request->optional || !http->ever_answered ? FEW_ATTEMPTS : ATTEMPTS))
            return status;
        double seconds = pause_before_retry(transfer.answer.retry_after, failures);
        if (seconds >= 1)
            report_note("retrying in %.0f s: %s", seconds, error_message());
        TRY(hub_pause(http->observer, seconds));
    }
}

typedef struct {
    char *text;
    size_t capacity, limit;
} TextBuffer;

static Status append_text(void *user, uint64_t offset, const void *data, size_t size) {
    TextBuffer *buffer = user;
    size_t end = offset + size;
    if (end > buffer->limit)
        return FAIL(STATUS_DAMAGED, "the answer is larger than %s", size_text(buffer->limit).text);
    if (end >= buffer->capacity) {
        char *larger = realloc(buffer->text, 2 * end);
        if (!larger)
            return FAIL_NO_MEMORY();
        buffer->text = larger;
        buffer->capacity = 2 * end;
    }
    memcpy(buffer->text + offset, data, size);
    buffer->text[end] = '\0';
    return STATUS_OK;
}

Status http_fetch_text(HttpClient *http, const char *url, size_t limit, char **text, HttpResponse *response) {
    TextBuffer buffer = {.limit = limit};
    HttpRequest request = {
        .kind = HTTP_WHOLE, .url = url, .write = append_text, .user = &buffer, .optional = true};
    Status status = http_fetch(http, &request, response);
    if (status == STATUS_OK && !buffer.text)
        status = FAIL(STATUS_DAMAGED, "the answer is empty");
    if (status != STATUS_OK)
        free(buffer.text);
    *text = status == STATUS_OK ? buffer.text : NULL;
    return status;
}

void http_hurry(HttpClient *http, bool hurried) {
    http->hurried = hurried;
}

Status http_open(const HubSettings *settings, const Observer *observer, HttpClient **out) {
    *out = NULL;
    HttpClient *http = malloc(sizeof *http);
    if (!http)
        return FAIL_NO_MEMORY();
    *http = (HttpClient){.settings = settings, .observer = observer};
    Status status = connection_open(settings, observer, &http->connection);
    if (status == STATUS_OK)
        *out = http;
    else
        http_close(http);
    return status;
}

void http_close(HttpClient *http) {
    if (http)
        connection_close(http->connection);
    free(http);
}
