/* Who may use the server: the key, and the rules that keep other sites' pages in a browser away from it. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_ACCESS_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_ACCESS_H

#include "runtime/programs/serve/api/problem.h"

enum { MAX_ALLOWED = 16 };

typedef struct {
    const char *key; /* NULL: none is needed */
    bool loopback;   /* the server listens only on a loopback address */
    /* The hosts and origins that flags allow. Each list ends with NULL. */
    const char *hosts[MAX_ALLOWED + 1], *origins[MAX_ALLOWED + 1];
} Access;

/* These take the values of headers, which are NULL where absent. */
bool access_check_site(const Access *access, const char *host, const char *origin, Problem *problem);
bool access_check_key(const Access *access, const char *authorization, const char *api_key, Problem *problem);
/* Returns whether --allow-origin covers the origin, which then gets CORS headers. */
bool access_shares_with(const Access *access, const char *origin);

#endif
