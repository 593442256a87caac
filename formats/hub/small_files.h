/* A model's files other than its weights: its config, index, tokenizer and templates. One flipped bit in them
 * changes every answer, so each is checked against its id whenever it is read, also from the cache. */
#ifndef FORMATS_HUB_SMALL_FILES_H
#define FORMATS_HUB_SMALL_FILES_H

#include "formats/hub/repository.h"

enum { MAX_SMALL_FILE_BYTES = 128 << 20 };

bool is_small_file(const RepositoryFile *file);
/* Returns whether the file at `path` has the content that the id names. An id of an unknown kind accepts any.
 */
bool small_file_is_intact(const RepositoryFile *file, const char *path);
/* Fetches the whole file into `data`, and again if it arrives damaged. */
Status small_file_fetch(const Repository *repository, const RepositoryFile *file, void *data);

#endif
