/* Reads the names of GGUF files: which type each holds, and which part of a split model it is. */
#ifndef FORMATS_HUB_QUANT_H
#define FORMATS_HUB_QUANT_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#include "io/base/error.h"

/* NAME-00002-of-00003.gguf is part 2 of 3, with the stem NAME. Any other GGUF is part 1 of 1. */
typedef struct {
    const char *whole;
    size_t stem_length;
    unsigned part, part_count;
} GgufName;

/* Returns false if the name does not end in .gguf. */
bool gguf_name_parse(const char *name, GgufName *parsed);
/* Writes the name of another part of the same split model. */
void gguf_part_name(const GgufName *split, unsigned part, char *name, size_t size);

/* Picks, among a repository's file names, the first part of the model that `quant` means: a type such as
 * Q4_K_M in any case, a file name, or "" for the default. The error lists the choices. */
Status quant_choose(const char *const *names, size_t count, const char *quant, const char **chosen);
/* Writes the `quant` for which quant_choose picks names[index]: its type, or its whole name if
 * the type would be ambiguous. Returns false if the file is not a model or the first part of one. */
bool quant_label(const char *const *names, size_t count, size_t index, char label[PATH_MAX]);
/* Returns the mtp-*.gguf that goes best with a model's file, or NULL. It lies in the model's folder or one
 * above it, as near as possible, and has as nearly as possible the model's bits for a weight. */
const char *quant_choose_draft_head(const char *const *names, size_t count, const char *model);

#endif
