/* The flags that say how tokens are chosen. */
#ifndef RUNTIME_PROGRAMS_COMMON_SAMPLING_FLAGS_H
#define RUNTIME_PROGRAMS_COMMON_SAMPLING_FLAGS_H

#include "runtime/offload.h"
#include "runtime/programs/common/flags.h"

typedef struct {
    bool given;
    uint64_t value;
} Seed;

typedef struct {
    FlagNumber temperature, top_k, top_p, min_p;
    FlagNumber repeat_penalty, presence_penalty, frequency_penalty, penalty_window;
    Seed seed;
    bool ignore_end;
} SamplingFlags;

FlagTable sampling_flags_table(SamplingFlags *flags);
/* Fills `sampling` with the model's defaults, as changed by the flags. Returns an exit status. */
int sampling_flags_apply(const SamplingFlags *flags, const offload_model *model, offload_sampling *sampling);

#endif
