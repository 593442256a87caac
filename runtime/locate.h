/* Opens a model by any name that the user may give. */
#ifndef RUNTIME_LOCATE_H
#define RUNTIME_LOCATE_H

#include "formats/source.h"
#include "io/report.h"

/* Downloads an hf: model first. */
Status locate_whole(const char *name, const Observer *observer, ModelSource **source);
/* Reads an hf: model's headers where they lie. */
Status locate_headers(const char *name, SourceScope scope, ModelSource **source);

#endif
