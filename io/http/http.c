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
    ATTEMPTS = 9,            /* in a row that bring nothing new; the pauses between them add up to a minute */
    FEW_ATTEMPTS = 3,        /* for a failure that is unlikely to pass: see attempt_limit */
    MAX_PAUSE_SECONDS = 301, /* the hub's rate limits have windows of five minutes */
    CANCEL_POLL_MICROSECONDS = 50000,
};

/* What all the connections of one download share, so that the user is told each thing once. */
typedef struct {
    atomic_bool ever_answered, noted_slow, noted_token;
    _Atomic double noted_pause_end; /* by clock_seconds */
} HubContact;

struct HttpClient {
    const HubSettings *settings;
    const Observer *observer;
    Connection *connection;
    bool hurried;
    HubContact *contact; /* points to own_contact in the first client */
    HubContact own_contact;
};

Status hub_pause(const Observer *observer, double seconds) {
    double end = clock_seconds() + seconds;
    while (clock_seconds() < end) {
        TRY(observer_check(observer));
        usleep(CANCEL_POLL_MICROSECONDS);
    }
    return observer_check(observer);
}

/* Explains an answer with an error code, and decides whether another attempt may help. */
static Status fail_refusal(const HubSettings *settings, Transfer *transfer) {
    const char *reason = transfer->response->error_code;
    const char *detail = transfer->answer.error_text;
    long code = transfer->response->code;
    const char *token_remedy = *settings->token
                                   ? "check that the access token is valid, has not expired and may read it"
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
    /* A 403 here is the file server's. Its signed addresses expire, and the next attempt gets a new one. */
    transfer->retry = code == 403 || code == 408 || code == 429 || (code >= 500 && code != 501);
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

static bool is_web_address(const char *url) {
    return strncasecmp(url, "https://", 8) == 0 || strncasecmp(url, "http://", 7) == 0;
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
        if (response->code != 0)
            atomic_store(&http->contact->ever_answered, true);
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
        if (!is_web_address(target) || strlen(target) >= sizeof url)
            return FAIL(STATUS_IO, "the server redirects to something that is not a usable web address");
        snprintf(url, sizeof url, "%s", target);
    }
    return FAIL(STATUS_IO, "the server redirects in a circle");
}

/* Logins expire, and the hub refuses an expired token even for a model that needs none. */
static Status ask_with_or_without_token(HttpClient *http, Transfer *transfer) {
    Status status = follow_redirects(http, transfer, transfer->request->url);
    bool sent_token = *http->settings->token && transfer->answer.at_hub && !transfer->without_token;
    if (!sent_token || transfer->response->code != 401)
        return status;
    transfer->without_token = true;
    TRY(follow_redirects(http, transfer, transfer->request->url));
    bool already_noted = atomic_exchange(&http->contact->noted_token, true);
    if (!already_noted)
        report_note("%s refused the access token, which may have expired; going on without it",
                    http->settings->endpoint);
    return STATUS_OK;
}

static Status attempt(HttpClient *http, Transfer *transfer) {
    char *shortcut = transfer->request->shortcut;
    if (shortcut && *shortcut) {
        Status status = follow_redirects(http, transfer, shortcut);
        if (status == STATUS_OK)
            return STATUS_OK;
        *shortcut = '\0';
        /* A refusal probably means that the signed address has expired, so the hub is asked with no pause. */
        long code = transfer->response->code;
        bool refused = code >= 400 && code < 500 && code != 429;
        if (!refused)
            return status;
    }
    return ask_with_or_without_token(http, transfer);
}

/* Returns how many attempts in a row may fail as the last one did. */
static int attempt_limit(const HttpClient *http, const Transfer *transfer) {
    long code = transfer->response->code;
    if (code == 429)
        return ATTEMPTS;
    if (code == 403 || transfer->request->optional || !atomic_load(&http->contact->ever_answered))
        return FEW_ATTEMPTS;
    return ATTEMPTS;
}

/* Waits as long as the server asked, or else a quarter of a second that doubles with each failure. */
static Status pause_before_retry(const HttpClient *http, const Transfer *transfer, int failures) {
    double asked = transfer->answer.wait_seconds;
    double seconds = fmin(MAX_PAUSE_SECONDS, asked > 0 ? asked : ldexp(0.25, failures - 1));
    double now = clock_seconds();
    if (seconds >= 1 && now >= atomic_load(&http->contact->noted_pause_end)) {
        atomic_store(&http->contact->noted_pause_end, now + seconds);
        report_note("retrying in %.0f s: %s", seconds, error_message());
    }
    return hub_pause(http->observer, seconds);
}

Status http_fetch(HttpClient *http, const HttpRequest *request, HttpResponse *response) {
    Transfer transfer = {.request = request,
                         .response = response,
                         .position = request->offset,
                         .first_byte_seconds = http->settings->stall_seconds,
                         .hurried = http->hurried,
                         .noted_slow = &http->contact->noted_slow};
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
        if (failures >= attempt_limit(http, &transfer))
            return status;
        TRY(pause_before_retry(http, &transfer, failures));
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
    *http = (HttpClient){.settings = settings, .observer = observer, .contact = &http->own_contact};
    Status status = connection_open(settings, observer, &http->connection);
    if (status == STATUS_OK)
        *out = http;
    else
        http_close(http);
    return status;
}

Status http_open_another(HttpClient *first, const Observer *observer, HttpClient **out) {
    TRY(http_open(first->settings, observer, out));
    (*out)->contact = first->contact;
    return STATUS_OK;
}

void http_close(HttpClient *http) {
    if (http)
        connection_close(http->connection);
    free(http);
}
