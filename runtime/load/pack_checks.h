/* What a model needs in order to read a pack. Both do nothing for any other source. */
#ifndef RUNTIME_LOAD_PACK_CHECKS_H
#define RUNTIME_LOAD_PACK_CHECKS_H

#include "runtime/model.h"

/* Has the model's compute threads check what its queue reads, whenever they would wait for the disk. */
Status model_enable_checks(offload_model *model);
size_t model_check_bytes(const offload_model *model);

#endif
