/* Opens a model by any name that the user may give. */
#ifndef FORMATS_LOCATE_H
#define FORMATS_LOCATE_H

#include "formats/source.h"
#include "io/base/report.h"
#include "io/mirrors.h"

/* Downloads an hf: model first. */
Status locate_whole(const char *name, const Observer *observer, ModelSource **source);
/* Reads an hf: model's headers where they lie. */
Status locate_headers(const char *name, SourceScope scope, ModelSource **source);
/* A pack and its mirrors, a list that ends with NULL. */
Status locate_mirrored(const char *name, const char *const *mirrors, ModelSource **source);
/* Puts the same into one list. `mirrors` may be NULL. */
Status locate_copies(const char *name, const char *const *mirrors, const char *paths[MAX_COPIES],
                     size_t *count);

#endif
