/* The open connections. When there are too many, the one that has been idle longest is closed, so that
 * clients which keep connections open cannot shut others out. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_CONNECTIONS_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_CONNECTIONS_H

#include <pthread.h>
#include <stdbool.h>

typedef struct Connection Connection;

typedef struct {
    pthread_mutex_t lock;
    unsigned most;
    Connection *first;
} Connections;

/* NULL if memory ran out, which the other calls accept. Remove a connection before closing its socket. */
Connection *connections_add(Connections *connections, int socket);
void connections_remove(Connections *connections, Connection *connection);
void connections_set_busy(Connections *connections, Connection *connection, bool busy);

#endif
