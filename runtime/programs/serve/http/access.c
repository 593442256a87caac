#include "runtime/programs/serve/http/access.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

enum { MAX_HOST_BYTES = 256 };

static bool is_listed(const char *const *list, const char *name) {
    while (*list && strcasecmp(*list, name) != 0)
        list++;
    return *list;
}

/* A page can point a name of its own at loopback, but then the Host header has that name. */
static bool is_our_host(const Access *access, const char *host) {
    char name[MAX_HOST_BYTES];
    size_t length = *host == '[' ? strcspn(host, "]") + 1 : strcspn(host, ":");
    if (length >= sizeof name)
        return false;
    snprintf(name, length + 1, "%s", host);
    struct in_addr address;
    return strcasecmp(name, "localhost") == 0 || strcmp(name, "[::1]") == 0 ||
           is_listed(access->hosts, name) ||
           (inet_pton(AF_INET, name, &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

static bool is_own_origin(const char *host, const char *origin) {
    const char *authority = strstr(origin, "://");
    return host && authority && strcasecmp(authority + strlen("://"), host) == 0;
}

bool access_shares_with(const Access *access, const char *origin) {
    return origin && (is_listed(access->origins, origin) || is_listed(access->origins, "*"));
}

bool access_check_site(const Access *access, const char *host, const char *origin, Problem *problem) {
    if (access->loopback && host && !is_our_host(access, host))
        return problem_set(problem, PROBLEM_FORBIDDEN,
                           "the Host '%.100s' is not this machine; allow its name with --allow-host", host);
    if (origin && !is_own_origin(host, origin) && !access_shares_with(access, origin))
        return problem_set(problem, PROBLEM_FORBIDDEN,
                           "pages from '%.100s' may not use this server; allow them with --allow-origin",
                           origin);
    return true;
}

/* Compares in a time that depends on the length of what was given, and not on where that differs from the
 * key. */
static bool is_key(const char *key, const char *given) {
    size_t key_length = strlen(key);
    size_t length = strlen(given);
    volatile size_t difference = key_length ^ length;
    for (size_t i = 0; i < length; i++)
        difference |= (unsigned char)(given[i] ^ key[i % key_length]);
    return difference == 0;
}

bool access_check_key(const Access *access, const char *authorization, const char *api_key,
                      Problem *problem) {
    static const char scheme[] = "Bearer ";
    bool bearer = authorization && strncasecmp(authorization, scheme, strlen(scheme)) == 0;
    if (!access->key || (bearer && is_key(access->key, authorization + strlen(scheme))) ||
        (api_key && is_key(access->key, api_key)))
        return true;
    return problem_set(
        problem, PROBLEM_UNAUTHORIZED,
        "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or as 'x-api-key'");
}
