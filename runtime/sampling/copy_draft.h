/* Drafts by copying. Agents spend much of their output repeating files, paths and code that they have just
 * read, so what followed the latest tokens the last time they appeared is a good guess at what follows them
 * now. */
#ifndef RUNTIME_SAMPLING_COPY_DRAFT_H
#define RUNTIME_SAMPLING_COPY_DRAFT_H

#include <stddef.h>
#include <stdint.h>

/* Longer matches than this are all taken to be equally good. */
enum { LONGEST_MATCH = 64 };

/* An earlier place in the text whose tokens match those at the text's end. */
typedef struct {
    size_t next;     /* the index of the token that followed the match */
    uint32_t length; /* tokens that match, up to LONGEST_MATCH; 0 if there is no such place */
} CopySource;

/* Returns the longest match, and of those the latest. */
CopySource copy_source_find(const int32_t *tokens, size_t count);
/* Returns the source for a text that has grown by its last token. */
CopySource copy_source_follow(CopySource source, const int32_t *tokens, size_t count);
/* Writes the next `length` tokens of the source. A draft that reaches the end of the text goes on by copying
 * itself, which continues a repeating pattern. */
void copy_source_draft(CopySource source, const int32_t *tokens, size_t count, int32_t *draft,
                       uint32_t length);

#endif
