#include "runtime/text/reply/events.h"

#include <stdlib.h>

#include "io/base/basics.h"

/* An event in the queue is this record, then its text and its name, each with a NUL after it. */
typedef struct {
    EventKind kind;
    size_t length;
} EventRecord;

Status events_start(Events *events, const json_t *stops) {
    *events = (Events){.stops = stops};
    TRY(bytes_reserve(&events->queue, REPLY_BUFFER_BYTES));
    return bytes_reserve(&events->held, REPLY_BUFFER_BYTES);
}

void events_release(Events *events) {
    free(events->queue.data);
    free(events->held.data);
}

static Status enqueue(Events *events, EventKind kind, Span text, const char *name) {
    if (events->closed || (!text.length && kind != EVENT_END))
        return STATUS_OK;
    if (events->taken == events->queue.length)
        events->taken = events->queue.length = 0;
    EventRecord record = {kind, text.length};
    Span parts[] = {{(const char *)&record, sizeof record}, text, {"", 1}, {name, strlen(name) + 1}};
    TRY(bytes_reserve(&events->queue, sizeof record + text.length + strlen(name) + 2));
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        TRY(bytes_append(&events->queue, parts[i]));
    events->closed = kind == EVENT_END || kind == EVENT_STOP;
    return STATUS_OK;
}

/* Queues the first `length` bytes of the held text. */
static Status release_held(Events *events, size_t length) {
    TRY(enqueue(events, EVENT_TEXT, span_slice(bytes_span(&events->held), 0, length), ""));
    bytes_drop_start(&events->held, length);
    return STATUS_OK;
}

/* Queues text, but holds back an ending that may begin a stop string. The stop string that is completed first
 * wins, so that it does not matter how tokens divide the text. */
static Status add_text(Events *events, Span text) {
    TRY(bytes_append(&events->held, text));
    Span held = bytes_span(&events->held);
    Span met = {0};
    size_t safe = held.length;
    size_t met_at = 0;
    for (size_t i = 0; i < json_array_size(events->stops); i++) {
        Span stop = span_of_json(json_array_get(events->stops, i));
        size_t at = span_find_start(held, stop);
        size_t end = at + stop.length;
        safe = min_u64(safe, at);
        if (stop.length && end <= held.length && (!met.length || end < met_at + met.length)) {
            met = stop;
            met_at = at;
        }
    }
    TRY(release_held(events, met.length ? met_at : safe));
    return met.length ? enqueue(events, EVENT_STOP, met, "") : STATUS_OK;
}

Status events_flush(Events *events) {
    return release_held(events, events->held.length);
}

Status events_add(Events *events, EventKind kind, Span text, const char *name) {
    if (kind == EVENT_TEXT)
        return events->closed ? STATUS_OK : add_text(events, text);
    TRY(events_flush(events));
    return enqueue(events, kind, text, name ? name : "");
}

bool events_next(Events *events, Event *event) {
    if (events->taken == events->queue.length)
        return false;
    EventRecord record;
    const char *start = events->queue.data + events->taken;
    memcpy(&record, start, sizeof record);
    const char *text = start + sizeof record;
    const char *name = text + record.length + 1;
    *event = (Event){
        .kind = record.kind, .text = {text, record.length}, .name = record.kind == EVENT_CALL ? name : NULL};
    events->taken += (size_t)(name - start) + strlen(name) + 1;
    return true;
}
