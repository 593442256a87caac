/* Reading and verifying packs. A pack's tensors are ranges of one segmented File, and its attached files
 * are the source's Folder. */
#ifndef FORMATS_PACK_PACK_H
#define FORMATS_PACK_PACK_H

#include "formats/pack/format.h"
#include "io/base/report.h"

/* Fills the source from the file `name` in its folder, which it replaces. */
Status pack_read(ModelSource *source, const char *name, SourceScope scope);
/* Fills an empty source from copies of one pack. A copy that cannot be used is left out with a note, as
 * long as another can; one that is a different model is refused. */
Status pack_read_copies(ModelSource *source, const char *const *paths, size_t count, SourceScope scope);

/* Returns the source's segments, or NULL unless the source is a pack. */
static inline SegmentMap *pack_segments(const ModelSource *source) {
    return source->file_count > 0 ? source->files[0]->segments : NULL;
}

/* Returns the name of an attached file. They are numbered from 0, and NULL follows the last. */
const char *pack_attached_name(const ModelSource *source, size_t number);

typedef struct {
    uint64_t file_bytes, content_bytes;
    uint64_t segments, compressed_segments;
} PackSummary;

/* Checks every byte, noting the first few damaged places. Progress is STAGE_LOAD, in bytes. */
Status pack_verify(const char *path, uint32_t threads, const Observer *observer, PackSummary *summary);

#endif
