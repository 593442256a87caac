/* Opens the listening socket, before the model is loaded, so that a port which is taken fails at once. */
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/http/http.h"

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} ListenAddress;

static int listen_at(const struct addrinfo *place) {
    int listener = socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0)
        return -1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, place->ai_addr, place->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0)
        return listener;
    int cause = errno;
    close(listener);
    errno = cause;
    return -1;
}

static int describe_listener(HttpServer *http) {
    ListenAddress address = {0};
    socklen_t length = sizeof address;
    char host[INET6_ADDRSTRLEN + 32];
    char port[8];
    if (getsockname(http->listener, &address.any, &length) != 0 ||
        getnameinfo(&address.any, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return CONSOLE_FAIL("cannot tell which address the server has");
    bool v6 = address.any.sa_family == AF_INET6;
    snprintf(http->url, sizeof http->url, "http://%s%s%s:%s", v6 ? "[" : "", host, v6 ? "]" : "", port);
    http->access.loopback = v6 ? IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr)
                               : ntohl(address.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    if (!http->access.loopback && !http->access.key)
        console_say("warning: anyone who can reach %s can use the model; set --api-key", http->url);
    return EXIT_DONE;
}

int http_listen(HttpServer *http, const char *host, unsigned port) {
    char service[16];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *places;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(host, service, &hints, &places);
    if (failure)
        return CONSOLE_FAIL("cannot listen on %s: %s", host, gai_strerror(failure));
    for (const struct addrinfo *place = places; place && http->listener < 0; place = place->ai_next)
        http->listener = listen_at(place);
    int cause = errno;
    freeaddrinfo(places);
    if (http->listener < 0)
        return CONSOLE_FAIL("cannot listen on %s, port %u: %s; choose another --host or --port", host, port,
                            strerror(cause));
    return describe_listener(http);
}
