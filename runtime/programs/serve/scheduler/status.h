/* A snapshot of the figures for /metrics and /status. The engine updates it, so that any connection can
 * report them while the model is busy. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATUS_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATUS_H

#include "runtime/programs/serve/scheduler/queue.h"

/* These count from the start of the server. */
typedef struct {
    uint64_t finished, failed, cancelled; /* jobs; `finished` includes the other two */
    uint64_t prompt_tokens, cached_tokens, generated_tokens, batches;
    uint64_t states_saved, states_restored;
} Totals;

typedef struct MetricsSnapshot MetricsSnapshot;

MetricsSnapshot *metrics_create(void);
void metrics_destroy(MetricsSnapshot *metrics);
/* Call it from the engine's thread when another model has been loaded. The name must outlive the snapshot.
 * Returns false if memory ran out. */
bool metrics_set_model(MetricsSnapshot *metrics, const char *name, const offload_model_info *info);
/* Updates the figures from the engine's thread. `model` is NULL once it is closed. Unless `now` is set, calls
 * beyond a few a second do nothing. */
void metrics_publish(MetricsSnapshot *metrics, offload_model *model, const Totals *totals, bool now);

bool metrics_is_asleep(MetricsSnapshot *metrics);
/* Writes the figures in Prometheus's text format. */
void metrics_write_metrics(MetricsSnapshot *metrics, Queue *queue, Blob *out);
/* Writes the same figures as JSON, and where each expert is. */
void metrics_write_status(MetricsSnapshot *metrics, Queue *queue, Blob *out);

#endif
