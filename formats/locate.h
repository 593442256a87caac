/* Opens a model by any name that the user may give: a path, "hf:..." or "ollama:...". */
#ifndef FORMATS_LOCATE_H
#define FORMATS_LOCATE_H

#include "formats/hub/hub.h"
#include "formats/source.h"
#include "io/base/report.h"
#include "io/mirrors.h"

/* Opens a model in order to run it. An hf: model is downloaded first. */
Status locate_whole(const char *name, const Observer *observer, ModelSource **source);
/* Opens a model without downloading it. The files of an hf: model are read from the hub as they are needed.
 */
Status locate_headers(const char *name, SourceScope scope, ModelSource **source);
/* Opens a pack together with its mirrors, whose list ends with NULL. */
Status locate_mirrored(const char *name, const char *const *mirrors, ModelSource **source);
/* Puts a pack's path and those of its mirrors into one list. `mirrors` may be NULL. */
Status locate_copies(const char *name, const char *const *mirrors, const char *paths[MAX_COPIES],
                     size_t *count);
/* Reads the headers of an hf: model that is about to be downloaded. `preview` must outlive the source. */
Status locate_preview(const char *spec, HubPreview *preview, ModelSource **source);

#endif
