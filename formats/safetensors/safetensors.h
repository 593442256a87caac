/* Reads a Hugging Face folder: config.json, and model.safetensors or the shards that its index names. */
#ifndef FORMATS_SAFETENSORS_SAFETENSORS_H
#define FORMATS_SAFETENSORS_SAFETENSORS_H

#include "formats/source.h"

/* Fills the source from its folder. */
Status safetensors_read_folder(ModelSource *source, SourceScope scope);

#endif
