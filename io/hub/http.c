#include "io/hub/http.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/basics.h"

enum {
    MAX_REDIRECTS = 10,
    ATTEMPTS = 9,     /* in a row that bring nothing new; the pauses between them add up to a minute */
    FEW_ATTEMPTS = 3, /* for an optional request, and for a hub that has never answered */
    CONNECT_SECONDS = 30,
    HURRIED_SECONDS = 10,
    SLOW_NOTE_SECONDS = 15,
    FIRST_BYTE_SECONDS = 1800, /* a caching mirror may fetch the whole file before it sends any */
    MAX_PAUSE_SECONDS = 300,
    CANCEL_POLL_MICROSECONDS = 50000,
    RECEIVE_BUFFER_BYTES = 512 * 1024,
};

struct Http {
    const HubSettings *settings;
    const Observer *observer;
    CURL *curl;
    struct curl_slist *authorization;
    bool hurried, ever_answered;
    char curl_error[CURL_ERROR_SIZE];
};

/* One request, through all its redirects and attempts. */
typedef struct {
    Http *http;
    const HttpRequest *request;
    HttpResponse *response;
    uint64_t position; /* of the next byte wanted */
    bool retry;        /* the last failure may pass */
    bool noted_slow;
    struct Exchange { /* the current request and answer */
        bool at_hub, ranged, body_started;
        Status status; /* why a callback stopped it */
        double last_activity;
        uint64_t range_start, range_total, content_length;
        char etag[HEADER_WORD_BYTES], error_text[256];
    } exchange;
} Transfer;

static CURLcode curl_start_result;

static void start_curl(void) {
    curl_start_result = curl_global_init(CURL_GLOBAL_DEFAULT);
}

Status hub_pause(const Observer *observer, double seconds) {
    double end = clock_seconds() + seconds;
    while (clock_seconds() < end) {
        TRY(observer_check(observer));
        usleep(CANCEL_POLL_MICROSECONDS);
    }
    return observer_check(observer);
}

/* The value of the header `line`, if it has this name. */
static const char *header_value(const char *line, const char *name) {
    size_t length = strlen(name);
    if (strncasecmp(line, name, length) != 0 || line[length] != ':')
        return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

/* Keeps the first value seen, without the quotes and the weak mark of an ETag. */
static void keep_word(char word[HEADER_WORD_BYTES], const char *value) {
    if (!value || *word)
        return;
    value += strncmp(value, "W/", 2) == 0 ? 2 : 0;
    value += *value == '"';
    size_t length = strcspn(value, "\" ");
    if (length < HEADER_WORD_BYTES)
        snprintf(word, HEADER_WORD_BYTES, "%.*s", (int)length, value);
}

static void keep_number(uint64_t *number, const char *value) {
    if (value && *value >= '0' && *value <= '9')
        *number = strtoull(value, NULL, 10);
}

static void keep_next_page(char next_page[URL_BYTES], const char *links) {
    const char *relation = links ? strstr(links, "rel=\"next\"") : NULL;
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    if (start)
        snprintf(next_page, URL_BYTES, "%.*s", (int)strcspn(start + 1, ">"), start + 1);
}

static size_t on_header(char *data, size_t one, size_t size, void *user) {
    Transfer *transfer = user;
    struct Exchange *exchange = &transfer->exchange;
    HttpResponse *response = transfer->response;
    char line[URL_BYTES] = "";
    size_t length = 0;
    /* Some values are shown to the user, so the line ends at the first control character. */
    while (length < min_u64(size, sizeof line - 1) && (data[length] == '\t' || (uint8_t)data[length] >= ' '))
        length++;
    memcpy(line, data, length);

    keep_word(response->commit, header_value(line, "x-repo-commit"));
    keep_word(response->id, header_value(line, "x-linked-etag"));
    keep_word(response->error_code, header_value(line, "x-error-code"));
    keep_word(exchange->etag, header_value(line, "etag"));
    keep_number(&response->size, header_value(line, "x-linked-size"));
    keep_number(&exchange->content_length, header_value(line, "content-length"));
    keep_next_page(response->next_page, header_value(line, "link"));
    const char *value = header_value(line, "content-range");
    if (value && strncasecmp(value, "bytes ", 6) == 0 && strchr(value, '/')) {
        keep_number(&exchange->range_start, value + 6);
        keep_number(&exchange->range_total, strchr(value, '/') + 1);
    }
    if ((value = header_value(line, "x-error-message")))
        snprintf(exchange->error_text, sizeof exchange->error_text, " (%.200s)", value);
    return one * size;
}

static Status fail_wrong_size(uint64_t sent, uint64_t promised) {
    return FAIL(STATUS_DAMAGED, "the server sent a file of %" PRIu64 " bytes, where the hub lists %" PRIu64,
                sent, promised);
}

static Status start_body(Transfer *transfer, long code) {
    const HttpRequest *request = transfer->request;
    const struct Exchange *exchange = &transfer->exchange;
    if (code == 206 && (!exchange->ranged || exchange->range_start != transfer->position))
        return FAIL(STATUS_IO, "the server sent another range of bytes than the one asked for");
    if (code == 200 && exchange->ranged && request->kind == HTTP_RANGE)
        return FAIL(STATUS_UNSUPPORTED, "the server ignores Range requests, so the file cannot be read in "
                                        "parts; download the model first");
    uint64_t total = code == 206 ? exchange->range_total : exchange->content_length;
    if (request->kind != HTTP_WHOLE && total != SIZE_UNKNOWN && total != request->file_size)
        return fail_wrong_size(total, request->file_size);
    if (code == 200)
        transfer->position = 0;
    return STATUS_OK;
}

static Status take_body(Transfer *transfer, const char *data, size_t size) {
    const HttpRequest *request = transfer->request;
    long code = 0;
    curl_easy_getinfo(transfer->http->curl, CURLINFO_RESPONSE_CODE, &code);
    /* The body of a redirect or an error is read only to keep the connection. */
    if ((code != 200 && code != 206) || size == 0)
        return STATUS_OK;
    if (!transfer->exchange.body_started)
        TRY(start_body(transfer, code));
    transfer->exchange.body_started = true;
    if (request->kind != HTTP_WHOLE && size > request->end - transfer->position)
        return FAIL(STATUS_DAMAGED, "the server sent more than the %" PRIu64 " bytes expected", request->end);
    TRY(request->write(request->user, transfer->position, data, size));
    transfer->position += size;
    transfer->exchange.last_activity = clock_seconds();
    return STATUS_OK;
}

static size_t on_body(char *data, size_t one, size_t size, void *user) {
    Transfer *transfer = user;
    transfer->exchange.status = take_body(transfer, data, size);
    return transfer->exchange.status == STATUS_OK ? one * size : 0;
}

static Status check_waiting(Transfer *transfer) {
    const Http *http = transfer->http;
    bool started = transfer->exchange.body_started;
    double idle = clock_seconds() - transfer->exchange.last_activity;
    double limit = http->hurried ? HURRIED_SECONDS
                   : started     ? http->settings->stall_seconds
                                 : FIRST_BYTE_SECONDS;
    TRY(observer_check(http->observer));
    if (idle > limit) {
        transfer->retry = started;
        return FAIL(STATUS_IO, "nothing came from %s for %.0f seconds", http->settings->endpoint, limit);
    }
    if (idle > SLOW_NOTE_SECONDS && !transfer->noted_slow) {
        transfer->noted_slow = true;
        report_note("still waiting for %s", http->settings->endpoint);
    }
    return STATUS_OK;
}

static int on_tick(void *user, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    Transfer *transfer = user;
    if (transfer->exchange.status == STATUS_OK)
        transfer->exchange.status = check_waiting(transfer);
    return transfer->exchange.status != STATUS_OK;
}

static Status fail_connection(Transfer *transfer, CURLcode result) {
    const Http *http = transfer->http;
    const char *cause = *http->curl_error ? http->curl_error : curl_easy_strerror(result);
    const char *remedy = "check the network, the proxy variables and HF_ENDPOINT";
    switch (result) {
    case CURLE_OUT_OF_MEMORY: return FAIL_NO_MEMORY();
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        transfer->response->unreachable = true;
        remedy = "name the certificates to trust in CURL_CA_BUNDLE";
        break;
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT: break;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT: transfer->response->unreachable = transfer->retry = true; break;
    default: transfer->retry = true;
    }
    return FAIL(STATUS_IO, "cannot fetch from %s: %s; %s", http->settings->endpoint, cause, remedy);
}

static Status fail_refusal(Transfer *transfer) {
    const HubSettings *settings = transfer->http->settings;
    const char *reason = transfer->response->error_code, *detail = transfer->exchange.error_text;
    long code = transfer->response->code;
    const char *token_remedy = *settings->token ? "check that the access token is valid and may read it"
                                                : "set HF_TOKEN to an access token that may read it";
    if (strcmp(reason, "GatedRepo") == 0)
        return FAIL(STATUS_IO, "the model is gated: accept its terms at %s/%s, and %s", settings->endpoint,
                    settings->repository, token_remedy);
    if (code == 404 && strcmp(reason, "EntryNotFound") == 0)
        return FAIL(STATUS_NOT_FOUND, "no such file at %s", settings->endpoint);
    /* The hub does not let a stranger tell a private repository from a missing one. */
    if (transfer->exchange.at_hub && (code == 401 || code == 403 || code == 404))
        return FAIL(code == 403 ? STATUS_IO : STATUS_NOT_FOUND,
                    "%s at %s: HTTP %ld%s; check the name, and if the model is private, %s",
                    code == 403 ? "access denied" : "not found", settings->endpoint, code, detail,
                    token_remedy);
    transfer->retry = code == 408 || code == 429 || (code >= 500 && code != 501);
    return FAIL(STATUS_IO, "%s answered HTTP %ld%s%s",
                transfer->exchange.at_hub ? settings->endpoint : "the file server", code, detail,
                transfer->retry ? "; try again later" : "");
}

/* Whether the scheme, host and port are the endpoint's. */
static bool is_at_hub(const HubSettings *settings, const char *url) {
    const char *host = strstr(settings->endpoint, "//") + 2;
    size_t length = (size_t)(strchrnul(host, '/') - settings->endpoint);
    return strncasecmp(url, settings->endpoint, length) == 0 && url[length] == '/';
}

static Status exchange_once(Transfer *transfer, const char *url) {
    Http *http = transfer->http;
    const HttpRequest *request = transfer->request;
    struct Exchange *exchange = &transfer->exchange;
    *exchange = (struct Exchange){
        .at_hub = is_at_hub(http->settings, url),
        .ranged = (request->kind == HTTP_RESUME || request->kind == HTTP_RANGE) &&
                  (transfer->position > 0 || request->end < request->file_size),
        .last_activity = clock_seconds(),
        .range_start = SIZE_UNKNOWN,
        .range_total = SIZE_UNKNOWN,
        .content_length = SIZE_UNKNOWN,
    };
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, transfer->position, request->end - 1);
    if (curl_easy_setopt(http->curl, CURLOPT_URL, url) != CURLE_OK ||
        curl_easy_setopt(http->curl, CURLOPT_RANGE, exchange->ranged ? range : NULL) != CURLE_OK)
        return FAIL_NO_MEMORY();
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER, exchange->at_hub ? http->authorization : NULL);
    curl_easy_setopt(http->curl, request->kind == HTTP_HEAD ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
    curl_easy_setopt(http->curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(http->curl, CURLOPT_XFERINFODATA, transfer);
    CURLcode result = curl_easy_perform(http->curl);
    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &transfer->response->code);
    http->ever_answered |= transfer->response->code != 0;
    TRY(exchange->status);
    return result == CURLE_OK ? STATUS_OK : fail_connection(transfer, result);
}

static Status finish_answer(Transfer *transfer) {
    HttpResponse *response = transfer->response;
    const HttpRequest *request = transfer->request;
    if (response->code != 200 && response->code != 206)
        return fail_refusal(transfer);
    if (request->kind == HTTP_HEAD) {
        /* A file server's own ETag may look like a SHA-256 without being the file's. */
        keep_word(response->id, transfer->exchange.at_hub ? transfer->exchange.etag : NULL);
        if (response->size == SIZE_UNKNOWN)
            response->size = transfer->exchange.content_length;
    } else if (request->kind != HTTP_WHOLE && transfer->position < request->end) {
        transfer->retry = true;
        return FAIL(STATUS_IO, "the server stopped at byte %" PRIu64 " of %" PRIu64, transfer->position,
                    request->end);
    }
    return STATUS_OK;
}

/* Redirects are followed here, not by libcurl, to decide who sees the token and to read their headers. */
static Status follow_redirects(Transfer *transfer, const char *start) {
    const HttpRequest *request = transfer->request;
    HttpResponse *response = transfer->response;
    char url[URL_BYTES];
    snprintf(url, sizeof url, "%s", start);
    *response = (HttpResponse){.size = SIZE_UNKNOWN};
    transfer->retry = false;
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        TRY(exchange_once(transfer, url));
        const char *target = NULL;
        curl_easy_getinfo(transfer->http->curl, CURLINFO_REDIRECT_URL, &target);
        if (!target) {
            TRY(finish_answer(transfer));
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

static Status attempt(Transfer *transfer) {
    char *shortcut = transfer->request->shortcut;
    if (shortcut && *shortcut) {
        if (follow_redirects(transfer, shortcut) == STATUS_OK)
            return STATUS_OK;
        *shortcut = '\0'; /* signed addresses expire */
    }
    return follow_redirects(transfer, transfer->request->url);
}

static double pause_before_retry(const Http *http, int failures) {
    curl_off_t asked = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &asked);
    return fmin(MAX_PAUSE_SECONDS, asked > 0 ? (double)asked : ldexp(0.25, failures - 1));
}

Status http_fetch(Http *http, const HttpRequest *request, HttpResponse *response) {
    Transfer transfer = {.http = http, .request = request, .response = response, .position = request->offset};
    uint64_t furthest = request->offset;
    for (int failures = 1;; failures++) {
        Status status = attempt(&transfer);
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
        double seconds = pause_before_retry(http, failures);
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

Status http_fetch_text(Http *http, const char *url, size_t limit, char **text, HttpResponse *response) {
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

void http_hurry(Http *http, bool hurried) {
    http->hurried = hurried;
}

/* libcurl reads the proxy variables itself, but leaves those for certificates to the program. */
static Status configure(Http *http) {
    const HubSettings *settings = http->settings;
    CURL *curl = http->curl;
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->curl_error);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    const struct {
        CURLoption option;
        const char *value;
    } texts[] = {
        {CURLOPT_USERAGENT, "offload/" OFFLOAD_VERSION}, {CURLOPT_CAINFO, settings->ca_file},
        {CURLOPT_PROXY_CAINFO, settings->ca_file},       {CURLOPT_CAPATH, settings->ca_folder},
        {CURLOPT_PROXY_CAPATH, settings->ca_folder},
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (texts[i].value && curl_easy_setopt(curl, texts[i].option, texts[i].value) == CURLE_OUT_OF_MEMORY)
            return FAIL_NO_MEMORY();
    char header[sizeof settings->token + 32];
    snprintf(header, sizeof header, "Authorization: Bearer %s", settings->token);
    if (*settings->token && !(http->authorization = curl_slist_append(NULL, header)))
        return FAIL_NO_MEMORY();
    return STATUS_OK;
}

Status http_open(const HubSettings *settings, const Observer *observer, Http **out) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *out = NULL;
    pthread_once(&once, start_curl);
    if (curl_start_result != CURLE_OK)
        return FAIL(STATUS_IO, "libcurl cannot start: %s", curl_easy_strerror(curl_start_result));
    Http *http = malloc(sizeof *http);
    if (!http)
        return FAIL_NO_MEMORY();
    *http = (Http){.settings = settings, .observer = observer, .curl = curl_easy_init()};
    Status status = http->curl ? configure(http) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        *out = http;
    else
        http_close(http);
    return status;
}

void http_close(Http *http) {
    if (!http)
        return;
    /* Closing may call back, and the last transfer is gone. */
    curl_easy_setopt(http->curl, CURLOPT_NOPROGRESS, 1L);
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->authorization);
    free(http);
}
