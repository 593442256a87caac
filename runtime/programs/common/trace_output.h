/* The file of --trace-out: which experts each token used, and nothing of its text. It is opened, started and
 * closed as any Output is. docs/reference/file-formats.md specifies the format. */
#ifndef RUNTIME_PROGRAMS_COMMON_TRACE_OUTPUT_H
#define RUNTIME_PROGRAMS_COMMON_TRACE_OUTPUT_H

#include "runtime/offload.h"
#include "runtime/programs/common/output_file.h"

/* Writes the header. The output must have a file, and have been started. */
void trace_output_begin(const Output *trace, const offload_model *model, const offload_model_info *info);
/* Writes one token's line, from what a session's routing callback was given. */
void trace_output_add(const Output *trace, const offload_model_info *info, offload_phase phase,
                      const uint16_t *experts);
/* Does the same, and adds the scores and guesses of the session's routing_details, which may be NULL. */
void trace_output_add_detailed(const Output *trace, const offload_model_info *info, offload_phase phase,
                               const uint16_t *experts, const offload_routing_detail *details);

#endif
