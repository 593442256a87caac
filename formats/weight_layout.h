/* The ways in which safetensors checkpoints spread a quantised matrix over several tensors. They are told
 * apart by names, types and shapes, so one model may mix them. */
#ifndef FORMATS_WEIGHT_LAYOUT_H
#define FORMATS_WEIGHT_LAYOUT_H

#include "formats/stored_matrix.h"

typedef struct {
    const Tensor *planes[PLANE_COUNT]; /* the codes are NULL if there is no such matrix */
    const Tensor *refused;             /* one that shows a method which is not supported */
    const char *refused_method;
    bool has_group_scales; /* NVFP4 in a checkpoint, whose third plane is PLANE_GROUP_SCALES */
} WeightTensors;

/* Finds the tensors of one matrix. `name` lacks ".weight", or whatever the layout has in its place. */
WeightTensors weight_tensors_find(const ModelSource *source, const char *name);
/* Describes the matrix as stored_matrix_of does, for any layout. `shape` counts values, however they are
 * packed. */
Status weight_tensors_describe(const ModelSource *source, const WeightTensors *tensors, const uint64_t *shape,
                               uint32_t rank, StoredMatrix *matrix);

/* Returns the config's quantization_config, or that of its text model, or NULL. */
const json_t *weight_layout_config(const ModelSource *source);
/* Refuses a config that names a method of quantisation which is not supported. */
Status weight_layout_check_config(const ModelSource *source);
/* Returns whether a tensor comes with quantised weights, but has no part in their values. */
bool weight_layout_ignores(const Tensor *tensor);

#endif
