#include "io/http/connection.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"

enum {
    CONNECT_SECONDS = 30,
    HURRIED_SECONDS = 10,
    SLOW_NOTE_SECONDS = 15,
    MAX_FIRST_BYTE_SECONDS = 1800,
    RECEIVE_BUFFER_BYTES = 512 * 1024, /* the most that libcurl 7.81 allows; it saves system calls */
};

struct Connection {
    const HubSettings *settings;
    const Observer *observer;
    CURL *curl;
    struct curl_slist *authorization;
    char curl_error[CURL_ERROR_SIZE];
};

/* The state of one exchange, which libcurl's callbacks share. */
typedef struct {
    const Connection *connection;
    Transfer *transfer;
    bool ranged, body_started;
    Status status; /* why a callback stopped it */
    double last_activity;
    uint64_t range_start, range_total; /* from Content-Range */
    double rate_limit_seconds;         /* until a used-up rate limit is renewed, or 0 */
} CurlExchange;

/* Returns the value of the header `line` if it has this name, and otherwise NULL. */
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
    if (strncmp(value, "W/", 2) == 0)
        value += 2;
    if (*value == '"')
        value++;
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

/* Finds the number in a parameter such as "; t=55". Returns SIZE_UNKNOWN if `key` is not among them. */
static uint64_t find_parameter(const char *parameters, char key) {
    uint64_t number = SIZE_UNKNOWN;
    for (const char *at = strchr(parameters, ';'); at; at = strchr(at + 1, ';')) {
        const char *name = at + 1 + strspn(at + 1, " ");
        if (*name != key)
            continue;
        keep_number(&number, name + 1 + strspn(name + 1, " ="));
        if (number != SIZE_UNKNOWN)
            break;
    }
    return number;
}

/* The hub sends a header such as `RateLimit: "api";r=0;t=55` with every answer: r requests remain, and the
 * window ends in t seconds. As t is rounded down, one second is added. */
static void keep_rate_limit(double *seconds, const char *value) {
    if (!value || find_parameter(value, 'r') != 0)
        return;
    uint64_t window_left = find_parameter(value, 't');
    if (window_left != SIZE_UNKNOWN)
        *seconds = (double)window_left + 1;
}

static size_t on_header(char *data, size_t one, size_t size, void *user) {
    CurlExchange *exchange = user;
    HttpAnswer *answer = &exchange->transfer->answer;
    HttpResponse *response = exchange->transfer->response;
    char line[URL_BYTES] = "";
    size_t length = 0;
    /* Some values are shown to the user, so the line ends at the first control character. */
    while (length < min_u64(size, sizeof line - 1) && (data[length] == '\t' || (uint8_t)data[length] >= ' '))
        length++;
    memcpy(line, data, length);

    keep_word(response->commit, header_value(line, "x-repo-commit"));
    keep_word(response->id, header_value(line, "x-linked-etag"));
    keep_word(response->error_code, header_value(line, "x-error-code"));
    keep_word(answer->etag, header_value(line, "etag"));
    keep_number(&response->size, header_value(line, "x-linked-size"));
    keep_number(&answer->content_length, header_value(line, "content-length"));
    keep_next_page(response->next_page, header_value(line, "link"));
    keep_rate_limit(&exchange->rate_limit_seconds, header_value(line, "ratelimit"));
    const char *value = header_value(line, "content-range");
    if (value && strncasecmp(value, "bytes ", 6) == 0 && strchr(value, '/')) {
        keep_number(&exchange->range_start, value + 6);
        keep_number(&exchange->range_total, strchr(value, '/') + 1);
    }
    value = header_value(line, "x-error-message");
    if (value)
        snprintf(answer->error_text, sizeof answer->error_text, " (%.200s)", value);
    return one * size;
}

static Status fail_wrong_size(uint64_t sent, uint64_t promised) {
    return FAIL(STATUS_DAMAGED, "the server sent a file of %" PRIu64 " bytes, where the hub lists %" PRIu64,
                sent, promised);
}

/* Checks that the body which is about to arrive is the one that was asked for. */
static Status start_body(const CurlExchange *exchange, long code) {
    Transfer *transfer = exchange->transfer;
    const HttpRequest *request = transfer->request;
    if (code == 206 && (!exchange->ranged || exchange->range_start != transfer->position))
        return FAIL(STATUS_IO, "the server sent another range of bytes than the one asked for");
    bool wants_whole_file = transfer->position == 0 && request->end == request->file_size;
    if (code == 200 && request->kind == HTTP_RANGE && !wants_whole_file) {
        transfer->response->range_ignored = true;
        return FAIL(STATUS_UNSUPPORTED, "the server ignores Range requests, so the file cannot be read in "
                                        "parts; download the model first");
    }
    uint64_t total = code == 206 ? exchange->range_total : transfer->answer.content_length;
    if (request->kind != HTTP_WHOLE && total != SIZE_UNKNOWN && total != request->file_size)
        return fail_wrong_size(total, request->file_size);
    if (code == 200)
        transfer->position = 0;
    return STATUS_OK;
}

static Status take_body(CurlExchange *exchange, const char *data, size_t size) {
    Transfer *transfer = exchange->transfer;
    const HttpRequest *request = transfer->request;
    long code = 0;
    curl_easy_getinfo(exchange->connection->curl, CURLINFO_RESPONSE_CODE, &code);
    /* The body of a redirect or an error is read only to keep the connection. */
    if ((code != 200 && code != 206) || size == 0)
        return STATUS_OK;
    if (!exchange->body_started)
        TRY(start_body(exchange, code));
    exchange->body_started = true;
    if (request->kind != HTTP_WHOLE && size > request->end - transfer->position)
        return FAIL(STATUS_DAMAGED, "the server sent more than the %" PRIu64 " bytes expected", request->end);
    TRY(request->write(request->user, transfer->position, data, size));
    transfer->position += size;
    exchange->last_activity = clock_seconds();
    return STATUS_OK;
}

static size_t on_body(char *data, size_t one, size_t size, void *user) {
    CurlExchange *exchange = user;
    exchange->status = take_body(exchange, data, size);
    return exchange->status == STATUS_OK ? one * size : 0;
}

/* Ends an exchange that has been cancelled, or that has been silent for too long. */
static Status check_waiting(const CurlExchange *exchange) {
    const Connection *connection = exchange->connection;
    Transfer *transfer = exchange->transfer;
    TRY(observer_check(connection->observer));
    double idle = clock_seconds() - exchange->last_activity;
    double limit =
        exchange->body_started ? connection->settings->stall_seconds : transfer->first_byte_seconds;
    if (transfer->hurried)
        limit = HURRIED_SECONDS;
    if (idle > limit) {
        transfer->retry = true;
        /* A caching mirror may fetch the whole file before it sends any, so the next attempt waits longer. */
        if (!exchange->body_started)
            transfer->first_byte_seconds = fmax(limit, fmin(2 * limit, MAX_FIRST_BYTE_SECONDS));
        return FAIL(STATUS_IO, "nothing came from %s for %.0f seconds", connection->settings->endpoint,
                    limit);
    }
    if (idle <= SLOW_NOTE_SECONDS)
        return STATUS_OK;
    bool already_noted = atomic_exchange(transfer->noted_slow, true);
    if (!already_noted)
        report_note("still waiting for %s", connection->settings->endpoint);
    return STATUS_OK;
}

static int on_tick(void *user, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    CurlExchange *exchange = user;
    if (exchange->status == STATUS_OK)
        exchange->status = check_waiting(exchange);
    return exchange->status == STATUS_OK ? 0 : 1;
}

static Status fail_connection(const Connection *connection, Transfer *transfer, CURLcode result) {
    const char *cause = *connection->curl_error ? connection->curl_error : curl_easy_strerror(result);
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
    case CURLE_OPERATION_TIMEDOUT:
        transfer->response->unreachable = true;
        transfer->retry = true;
        break;
    default: transfer->retry = true;
    }
    return FAIL(STATUS_IO, "cannot fetch from %s: %s; %s", connection->settings->endpoint, cause, remedy);
}

/* Returns whether the scheme, host and port are the endpoint's. */
static bool is_at_hub(const HubSettings *settings, const char *url) {
    const char *host = strstr(settings->endpoint, "//") + 2;
    size_t length = (size_t)(strchrnul(host, '/') - settings->endpoint);
    return strncasecmp(url, settings->endpoint, length) == 0 && url[length] == '/';
}

Status connection_exchange(Connection *connection, Transfer *transfer, const char *url) {
    CURL *curl = connection->curl;
    const HttpRequest *request = transfer->request;
    HttpAnswer *answer = &transfer->answer;
    *answer = (HttpAnswer){.at_hub = is_at_hub(connection->settings, url), .content_length = SIZE_UNKNOWN};
    CurlExchange exchange = {
        .connection = connection,
        .transfer = transfer,
        .ranged = request->kind == HTTP_RESUME || request->kind == HTTP_RANGE,
        .last_activity = clock_seconds(),
        .range_start = SIZE_UNKNOWN,
        .range_total = SIZE_UNKNOWN,
    };
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, transfer->position, request->end - 1);
    if (curl_easy_setopt(curl, CURLOPT_URL, url) != CURLE_OK ||
        curl_easy_setopt(curl, CURLOPT_RANGE, exchange.ranged ? range : NULL) != CURLE_OK)
        return FAIL_NO_MEMORY();
    bool sends_token = answer->at_hub && !transfer->without_token;
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, sends_token ? connection->authorization : NULL);
    curl_easy_setopt(curl, request->kind == HTTP_HEAD ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &exchange);
    CURLcode result = curl_easy_perform(curl);
    curl_off_t retry_after = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &transfer->response->code);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &answer->redirect);
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
    bool rate_limited = transfer->response->code == 429 && exchange.rate_limit_seconds > 0;
    answer->wait_seconds = rate_limited ? exchange.rate_limit_seconds : (double)retry_after;
    TRY(exchange.status);
    return result == CURLE_OK ? STATUS_OK : fail_connection(connection, transfer, result);
}

/* libcurl reads the proxy variables itself, but leaves those for certificates to the program. */
static Status configure(Connection *connection) {
    const HubSettings *settings = connection->settings;
    CURL *curl = connection->curl;
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, connection->curl_error);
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
    if (!*settings->token)
        return STATUS_OK;
    char header[sizeof settings->token + 32];
    snprintf(header, sizeof header, "Authorization: Bearer %s", settings->token);
    connection->authorization = curl_slist_append(NULL, header);
    return connection->authorization ? STATUS_OK : FAIL_NO_MEMORY();
}

static CURLcode curl_start_result;

static void start_curl(void) {
    curl_start_result = curl_global_init(CURL_GLOBAL_DEFAULT);
}

Status connection_open(const HubSettings *settings, const Observer *observer, Connection **out) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *out = NULL;
    pthread_once(&once, start_curl);
    if (curl_start_result != CURLE_OK)
        return FAIL(STATUS_IO, "libcurl cannot start: %s", curl_easy_strerror(curl_start_result));
    Connection *connection = malloc(sizeof *connection);
    if (!connection)
        return FAIL_NO_MEMORY();
    *out = connection;
    *connection = (Connection){.settings = settings, .observer = observer, .curl = curl_easy_init()};
    return connection->curl ? configure(connection) : FAIL_NO_MEMORY();
}

void connection_close(Connection *connection) {
    if (!connection)
        return;
    /* libcurl may call on_tick while it closes, with a pointer to an exchange that no longer exists. */
    curl_easy_setopt(connection->curl, CURLOPT_NOPROGRESS, 1L);
    curl_easy_cleanup(connection->curl);
    curl_slist_free_all(connection->authorization);
    free(connection);
}
