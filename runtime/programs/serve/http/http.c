#include "runtime/programs/serve/http/http.h"

#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/http/routes.h"

#define WATCH_SECONDS 0.1     /* between checks that a waiting client is still there */
#define HEARTBEAT_SECONDS 2.0 /* of silence, after which a stream sends an empty event */
#define FAREWELL_SECONDS 1.0  /* that the last responses get to leave at shutdown */

enum { NO_TIMEOUT = 0, SILENCE_SECONDS = 120, BUFFER_BYTES = 32 << 10, STREAM_BLOCK_BYTES = 4 << 10 };
/* libmicrohttpd counts a connection until its thread has ended, so its own limit needs this many to spare. */
enum { CLOSING_CONNECTIONS = 256 };
/* A stack of this size is just too small for the kernel to back it with a huge page. */
enum { STACK_BYTES = 1920 << 10 };
/* A refused body is read and dropped, since a client that is still sending would miss the refusal. */
enum { MAX_DROPPED_BYTES = 64 << 20 };

typedef struct {
    HttpServer *http;
    struct MHD_Connection *connection;
    const Route *route;
    Exchange exchange;
    size_t dropped, sent;
    bool preflight;
} HttpCall;

static const char *header(const HttpCall *call, const char *name) {
    return MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND, name);
}

static void add_sharing_headers(const HttpCall *call, struct MHD_Response *response) {
    const char *origin = header(call, "Origin");
    const char *wanted = header(call, "Access-Control-Request-Headers");
    if (!access_shares_with(&call->http->access, origin))
        return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", origin);
    MHD_add_response_header(response, "Vary", "Origin");
    if (call->preflight)
        MHD_add_response_header(response, "Access-Control-Allow-Methods", "GET, POST");
    if (call->preflight && wanted)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", wanted);
}

static enum MHD_Result respond(const HttpCall *call, unsigned status, const char *type,
                               struct MHD_Response *response) {
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, "Content-Type", type ? type : "application/json");
    MHD_add_response_header(response, "Cache-Control", "no-store");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "Content-Security-Policy",
                            "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
                            "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
                            "require-trusted-types-for 'script'; trusted-types 'none'");
    if (status == MHD_HTTP_TOO_MANY_REQUESTS)
        MHD_add_response_header(response, "Retry-After", "5");
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, "Allow", call->route->api ? "POST" : "GET, HEAD");
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    add_sharing_headers(call, response);
    enum MHD_Result result = MHD_queue_response(call->connection, status, response);
    MHD_destroy_response(response);
    return result;
}

/* The error is written outside the allowance for requests, since a full allowance may be the very problem. */
static enum MHD_Result respond_with_problem(const HttpCall *call) {
    const Problem *problem = &call->exchange.problem;
    json_t *error = call->exchange.api->error(problem);
    char *text = json_dumps(error, JSON_COMPACT);
    json_decref(error);
    struct MHD_Response *response =
        text ? MHD_create_response_from_buffer(strlen(text), text, MHD_RESPMEM_MUST_COPY) : NULL;
    free(text);
    return respond(call, problem_names(problem)->status, NULL, response);
}

static enum MHD_Result respond_with_output(HttpCall *call) {
    Exchange *exchange = &call->exchange;
    Blob *out = &exchange->reply.out;
    FILE *file = exchange->reply.earlier_out;
    if (file)
        spill(out, &file);
    if (out->failed)
        problem_no_memory(&exchange->problem);
    if (exchange->problem.kind != PROBLEM_NONE)
        return respond_with_problem(call);
    return respond(call, MHD_HTTP_OK, call->route->content_type,
                   file ? MHD_create_response_from_fd((size_t)ftell(file), dup(fileno(file)))
                        : MHD_create_response_from_buffer(out->length, out->data, MHD_RESPMEM_PERSISTENT));
}

static int socket_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

/* libmicrohttpd notices a closed socket only when it next reads or writes. */
static bool has_hung_up(const HttpCall *call) {
    return poll(&(struct pollfd){.fd = socket_of(call->connection), .events = POLLRDHUP}, 1, 0) > 0;
}

static ssize_t read_stream(void *user, uint64_t position, char *to, size_t room) {
    (void)position;
    HttpCall *call = user;
    Exchange *exchange = &call->exchange;
    Blob *out = &exchange->reply.out;
    if (call->sent == out->length)
        call->sent = out->length = 0;
    for (double quiet_since = clock_seconds(); out->length == 0;) {
        if (exchange->over)
            return MHD_CONTENT_READER_END_OF_STREAM;
        if (has_hung_up(call))
            return MHD_CONTENT_READER_END_WITH_ERROR;
        if (clock_seconds() - quiet_since >= HEARTBEAT_SECONDS)
            exchange->api->heartbeat(&exchange->reply);
        exchange_advance(exchange, out->length > 0 ? 0 : WATCH_SECONDS);
    }
    size_t length = out->length - call->sent < room ? out->length - call->sent : room;
    memcpy(to, out->data + call->sent, length);
    call->sent += length;
    return (ssize_t)length;
}

/* The time that the model takes must not count as the client's silence. */
static void set_timeout(const HttpCall *call, unsigned seconds) {
    MHD_set_connection_option(call->connection, MHD_CONNECTION_OPTION_TIMEOUT, seconds);
}

static enum MHD_Result respond_with_reply(HttpCall *call) {
    Exchange *exchange = &call->exchange;
    exchange_prepare(exchange);
    if (!exchange_start(exchange))
        return respond_with_problem(call);
    if (exchange->request.stream)
        return respond(
            call, MHD_HTTP_OK, "text/event-stream",
            MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream, call, NULL));
    set_timeout(call, NO_TIMEOUT);
    while (!exchange->over && !has_hung_up(call))
        exchange_advance(exchange, WATCH_SECONDS);
    set_timeout(call, SILENCE_SECONDS);
    return exchange->over ? respond_with_output(call) : MHD_NO;
}

/* Returns false if the client hung up first. A failure is left in the exchange's problem. */
static bool wait_for_model(HttpCall *call) {
    Exchange *exchange = &call->exchange;
    if (!exchange_claim_model(exchange, call->route->api != NULL) || exchange_await_model(exchange, 0))
        return true;
    set_timeout(call, NO_TIMEOUT);
    while (!exchange_await_model(exchange, WATCH_SECONDS))
        if (has_hung_up(call))
            return false;
    set_timeout(call, SILENCE_SECONDS);
    return true;
}

static enum MHD_Result answer(HttpCall *call) {
    Exchange *exchange = &call->exchange;
    if (exchange->problem.kind != PROBLEM_NONE)
        return respond_with_problem(call);
    if (call->preflight)
        return respond(call, MHD_HTTP_NO_CONTENT, NULL,
                       MHD_create_response_from_buffer(0, NULL, MHD_RESPMEM_PERSISTENT));
    if (call->route->file)
        return respond(call, MHD_HTTP_OK, call->route->content_type,
                       MHD_create_response_from_buffer(strlen(call->route->file), (void *)call->route->file,
                                                       MHD_RESPMEM_PERSISTENT));
    const Route *route = call->route;
    if ((route->api || route->needs_model) && !wait_for_model(call))
        return MHD_NO;
    if (exchange->problem.kind != PROBLEM_NONE)
        return respond_with_problem(call);
    if (!route->answer)
        return respond_with_reply(call);
    route->answer(exchange, &exchange->reply.out);
    exchange_leave_model(exchange);
    return respond_with_output(call);
}

/* Returns the API that reads the body and words errors. A route with no body guesses from the headers. */
static const Api *choose_api(const HttpCall *call) {
    if (call->route && call->route->api)
        return call->route->api;
    return header(call, "anthropic-version") ? &messages_api : &chat_api;
}

static bool takes_method(const Route *route, const char *method) {
    if (route->api)
        return strcmp(method, "POST") == 0;
    return strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
}

/* Finds the route, and checks all that can be checked from the headers. */
static bool admit(HttpCall *call, const char *path, const char *method) {
    const Access *access = &call->http->access;
    Exchange *exchange = &call->exchange;
    Problem *problem = &exchange->problem;
    const Route *route = route_find(path, &exchange->named_in_url);
    if (!exchange->named_in_url)
        exchange->named_in_url =
            MHD_lookup_connection_value(call->connection, MHD_GET_ARGUMENT_KIND, "model");
    call->route = route;
    call->preflight = strcmp(method, "OPTIONS") == 0;
    exchange->api = choose_api(call);
    if (!access_check_site(access, header(call, "Host"), header(call, "Origin"), problem))
        return false;
    if (!route)
        return problem_set(problem, PROBLEM_NOT_FOUND, "there is nothing at %.200s", path);
    if (call->preflight)
        return true;
    if (!takes_method(route, method))
        return problem_set(problem, PROBLEM_WRONG_METHOD, "%.200s takes %s", path,
                           route->api ? "POST" : "GET");
    return route->keyless ||
           access_check_key(access, header(call, "Authorization"), header(call, "x-api-key"), problem);
}

static bool check_size(HttpCall *call, uint64_t size) {
    return size <= call->exchange.service->max_body ||
           problem_set(&call->exchange.problem, PROBLEM_TOO_LARGE,
                       "the body is larger than %zu bytes; raise --max-body",
                       call->exchange.service->max_body);
}

static enum MHD_Result begin_call(HttpCall *call, const char *path, const char *method) {
    const char *declared = header(call, "Content-Length");
    uint64_t size = declared ? strtoull(declared, NULL, 10) : 0;
    if (admit(call, path, method) && check_size(call, size))
        return MHD_YES;
    return size > MAX_DROPPED_BYTES || header(call, "Expect") ? respond_with_problem(call) : MHD_YES;
}

static enum MHD_Result take_upload(HttpCall *call, const char *data, size_t size) {
    Exchange *exchange = &call->exchange;
    if (exchange->problem.kind == PROBLEM_NONE && call->route->api &&
        check_size(call, exchange->body.length + size)) {
        blob_add(&exchange->body, data, size);
        if (!exchange->body.failed)
            return MHD_YES;
        problem_no_memory(&exchange->problem);
    }
    blob_free(&exchange->body);
    call->dropped += size;
    return call->dropped <= MAX_DROPPED_BYTES ? MHD_YES : MHD_NO;
}

static void set_busy(HttpServer *http, struct MHD_Connection *connection, bool busy) {
    connections_set_busy(
        &http->connections,
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context, busy);
}

static void note_connection(void *user, struct MHD_Connection *connection, void **context,
                            enum MHD_ConnectionNotificationCode event) {
    HttpServer *http = user;
    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        *context = connections_add(&http->connections, socket_of(connection));
    else
        connections_remove(&http->connections, *context);
}

/* libmicrohttpd calls this once with the headers, then with each part of the body, then with none. */
static enum MHD_Result handle(void *user, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **state) {
    (void)version;
    HttpServer *http = user;
    HttpCall *call = *state;
    if (!call) {
        call = malloc(sizeof *call);
        if (!call)
            return MHD_NO;
        *state = call;
        *call = (HttpCall){.http = http, .connection = connection, .exchange.service = http->service};
        http->calls++;
        set_busy(http, connection, true);
        return begin_call(call, path, method);
    }
    size_t size = *upload_size;
    *upload_size = 0;
    return size > 0 ? take_upload(call, upload, size) : answer(call);
}

static void end_call(void *user, struct MHD_Connection *connection, void **state,
                     enum MHD_RequestTerminationCode reason) {
    (void)reason;
    HttpCall *call = *state;
    if (!call)
        return;
    exchange_release(&call->exchange);
    free(call);
    *state = NULL;
    set_busy(user, connection, false);
    ((HttpServer *)user)->calls--;
}

int http_start(HttpServer *http) {
    http->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, handle,
        http, MHD_OPTION_LISTEN_SOCKET, http->listener, MHD_OPTION_NOTIFY_COMPLETED, end_call, http,
        MHD_OPTION_NOTIFY_CONNECTION, note_connection, http, MHD_OPTION_CONNECTION_LIMIT,
        http->connections.most + CLOSING_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT,
        (unsigned)SILENCE_SECONDS, MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)BUFFER_BYTES,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES, MHD_OPTION_END);
    http->listener = -1; /* libmicrohttpd closes it */
    return http->daemon ? EXIT_DONE : CONSOLE_FAIL("libmicrohttpd cannot start at %s", http->url);
}

void http_stop(HttpServer *http) {
    for (double start = clock_seconds(); http->calls > 0 && clock_seconds() - start < FAREWELL_SECONDS;)
        usleep(10000);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    if (http->listener >= 0)
        close(http->listener);
}
