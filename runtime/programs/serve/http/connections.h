/* The open connections. When there are too many, the one that has been idle longest is closed, so that
 * clients which keep connections open cannot shut others out. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_CONNECTIONS_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_CONNECTIONS_H

#include <pthread.h>
#include <stdbool.h>

typedef struct ClientConnection ClientConnection;

typedef struct {
    pthread_mutex_t lock;
    unsigned most;
    ClientConnection *first;
} Connections;

/* Returns NULL if memory ran out, which the other calls accept. Remove a connection before closing its
 * socket. */
ClientConnection *connections_add(Connections *connections, int socket);
void connections_remove(Connections *connections, ClientConnection *connection);
void connections_set_busy(Connections *connections, ClientConnection *connection, bool busy);

#endif
