/* Reads the header of one GGUF file: its metadata, then its list of tensors. */
#ifndef FORMATS_GGUF_HEADER_H
#define FORMATS_GGUF_HEADER_H

#include "formats/source.h"

/* Returns the metadata, and adds the file's tensors to `source` unless that is NULL. */
Status gguf_read_header(File *file, ModelSource *source, json_t **metadata);

#endif
