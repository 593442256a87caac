/* Reads GGUF versions 2 and 3, little-endian, in one file or split into numbered parts. */
#ifndef FORMATS_GGUF_GGUF_H
#define FORMATS_GGUF_GGUF_H

#include "formats/source.h"

#define GGUF_MAGIC "GGUF"

/* Fills the source from the file `name` in its folder, and from that file's sibling parts. */
Status gguf_read(ModelSource *source, const char *name, SourceScope scope);

#endif
