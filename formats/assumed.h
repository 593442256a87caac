/* Stands in for the weights of a model of which only the config is at hand, so that it can be planned. They
 * are taken to be stored as the config says, in a file that cannot be read. */
#ifndef FORMATS_ASSUMED_H
#define FORMATS_ASSUMED_H

#include "formats/stored_matrix.h"

/* What a tensor is for, which decides its type. Checkpoints quantise the experts, and perhaps the dense
 * layers. */
typedef enum { ASSUMED_EXPERT, ASSUMED_DENSE, ASSUMED_PLAIN, ASSUMED_INTEGERS, ASSUMED_ROLES } AssumedRole;

/* Gives the stand-in file to a source that has its config and no files. */
Status assumed_weights_start(ModelSource *source);
/* Assumes a GGUF quantisation, such as Q4_K_M, in place of what the config says. Call it before the first
 * assumed_matrix. It refuses a source that has weights. */
Status assumed_weights_quantise(ModelSource *source, const char *name);
/* Whether the config gives the MoE layers shared experts. */
bool assumed_shared_experts(const ModelSource *source);
/* Describes a matrix of this role and shape, as stored_matrix_of would. Each call adds a tensor to the end of
 * the file. */
Status assumed_matrix(const ModelSource *source, AssumedRole role, const uint64_t *shape, uint32_t rank,
                      StoredMatrix *matrix);
/* Tells the user which types were assumed. */
void assumed_weights_note(const ModelSource *source, bool has_experts);

#endif
