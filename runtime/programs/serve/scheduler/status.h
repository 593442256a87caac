/* The figures that the engine posts, so that any connection can report them while the model is busy. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATUS_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATUS_H

#include "runtime/programs/serve/scheduler/queue.h"

/* Since the server started. */
typedef struct {
    uint64_t finished, failed, cancelled; /* jobs; the first counts all */
    uint64_t prompt_tokens, cached_tokens, generated_tokens, batches;
    uint64_t states_saved, states_restored;
} Totals;

typedef struct MetricsSnapshot MetricsSnapshot;

MetricsSnapshot *metrics_create(const offload_model_info *info);
void metrics_destroy(MetricsSnapshot *metrics);
/* From the engine's thread; `model` is NULL once it is closed. Unless `now`, it does so a few times a second.
 */
void metrics_publish(MetricsSnapshot *metrics, offload_model *model, const Totals *totals, bool now);

bool metrics_is_asleep(MetricsSnapshot *metrics);
/* In Prometheus's text format. */
void metrics_write_metrics(MetricsSnapshot *metrics, Queue *queue, Blob *out);
/* The same figures as JSON, with where each expert is. */
void metrics_write_status(MetricsSnapshot *metrics, Queue *queue, const char *model, Blob *out);

#endif
