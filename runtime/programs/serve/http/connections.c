#include "runtime/programs/serve/http/connections.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"

struct ClientConnection {
    ClientConnection *next;
    int socket;
    bool busy, closing;
    double idle_since;
};

/* Closes the connection that has been idle longest, if there are too many. If all the others are busy, that
 * is the newest one. Its thread sees the end of its input, and leaves. */
static void close_one_too_many(const Connections *connections) {
    ClientConnection *longest_idle = NULL;
    unsigned count = 0;
    for (ClientConnection *each = connections->first; each; each = each->next) {
        if (each->closing)
            continue;
        count++;
        if (!each->busy && (!longest_idle || each->idle_since < longest_idle->idle_since))
            longest_idle = each;
    }
    if (count <= connections->most || !longest_idle)
        return;
    longest_idle->closing = true;
    shutdown(longest_idle->socket, SHUT_RDWR);
}

ClientConnection *connections_add(Connections *connections, int socket) {
    ClientConnection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    pthread_mutex_lock(&connections->lock);
    *connection =
        (ClientConnection){.next = connections->first, .socket = socket, .idle_since = clock_seconds()};
    connections->first = connection;
    close_one_too_many(connections);
    pthread_mutex_unlock(&connections->lock);
    return connection;
}

void connections_remove(Connections *connections, ClientConnection *connection) {
    if (!connection)
        return;
    pthread_mutex_lock(&connections->lock);
    ClientConnection **link = &connections->first;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    pthread_mutex_unlock(&connections->lock);
    free(connection);
}

void connections_set_busy(Connections *connections, ClientConnection *connection, bool busy) {
    if (!connection)
        return;
    pthread_mutex_lock(&connections->lock);
    connection->busy = busy;
    connection->idle_since = clock_seconds();
    pthread_mutex_unlock(&connections->lock);
}
