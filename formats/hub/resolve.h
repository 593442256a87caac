/* Finds the revision that a spec stands for, and the files of it that the model needs. */
#ifndef FORMATS_HUB_RESOLVE_H
#define FORMATS_HUB_RESOLVE_H

#include "formats/hub/repository.h"

/* Prefers a revision that the cache holds whole; then its `http` is NULL. Writes nothing. */
Status repository_resolve(const char *spec, const Observer *observer, Repository **out);
/* Finds the main revision and all of its files, without choosing a model among them. */
Status repository_open_listing(const char *spec, Repository **out);
/* Finds the MTP head for the GGUF that was resolved. Its name is NULL if there is none. */
Status repository_find_draft_head(Repository *repository, RepositoryFile *head);
void repository_close(Repository *repository);

/* Gives one of the needed files. `index` must be below json_array_size(repository->needed). */
Status repository_needed_file(Repository *repository, size_t index, RepositoryFile *file);

#endif
