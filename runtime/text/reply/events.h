/* The queue of events that the reply parser produces. Stop strings are applied to text as it is added. */
#ifndef RUNTIME_TEXT_REPLY_EVENTS_H
#define RUNTIME_TEXT_REPLY_EVENTS_H

#include "io/base/bytes.h"

/* The buffers of a reply start at this size, so that parsing an ordinary token allocates nothing. */
enum { REPLY_BUFFER_BYTES = 8 << 10 };

/* The values are those of offload_event_kind. */
typedef enum { EVENT_TEXT, EVENT_REASONING, EVENT_CALL, EVENT_END, EVENT_STOP } EventKind;

/* Its strings are NUL-terminated, and last until something is added to the queue. */
typedef struct {
    EventKind kind;
    Span text;
    const char *name;
} Event;

typedef struct {
    const json_t *stops; /* a list of strings, or NULL */
    Bytes queue;
    size_t taken;
    Bytes held;  /* text that may begin a stop string */
    bool closed; /* by an END or a STOP, after which nothing is added */
} Events;

/* Starts an empty queue, with enough memory for any one token's text. */
Status events_start(Events *events, const json_t *stops);
void events_release(Events *events);
Status events_add(Events *events, EventKind kind, Span text, const char *name);
/* Queues the text that was held back. */
Status events_flush(Events *events);
bool events_next(Events *events, Event *event);

#endif
