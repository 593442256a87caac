/* One revision of one repository: which files it has, and which of them the model needs. */
#ifndef FORMATS_HUB_REPOSITORY_H
#define FORMATS_HUB_REPOSITORY_H

#include <jansson.h>

#include "io/http/http.h"

enum { COMMIT_DIGITS = 40 };

typedef struct {
    HubSettings settings;
    HttpClient *http; /* NULL when the revision is taken from the cache alone */
    char commit[COMMIT_DIGITS + 1];
    bool is_main;   /* the hub has just said that this is the main branch */
    json_t *files;  /* name -> {"size", "id"}, or null for a name that is known to be absent */
    bool listed;    /* `files` has them all; otherwise each is asked for by name */
    json_t *needed; /* names, with the weights last */
    char *gguf;     /* the first part, or NULL for safetensors */
} Repository;

/* The strings last as long as the repository's revision. */
typedef struct {
    const char *name; /* NULL if there is no such file */
    const char *id;   /* the blob's name: a SHA-256 for a large file, else git's id. May be NULL offline. */
    uint64_t size;
} RepositoryFile;

/* Empties the repository and sets its commit; "" stands for a main branch that is not resolved yet. */
Status repository_reset(Repository *repository, const char *commit);
/* Records a file. `id` is dropped unless it is safe as a file name. */
Status repository_add(Repository *repository, const char *name, uint64_t size, const char *id);

/* Asks the hub for the commit, unless it is set, and for the list of files. Where that fails, but the hub
 * has the file `expected_file` (if not NULL), the repository is left unlisted. */
Status repository_list(Repository *repository, const char *expected_file);
/* Looks a file up, and asks the hub if it is not known yet. An absent file is no failure. */
Status repository_find(Repository *repository, const char *name, RepositoryFile *file);
/* Returns what is already known of a file, without asking the hub. */
RepositoryFile repository_known_file(const Repository *repository, const char *name);
/* Lists the names of the known files. The caller frees the array, but not its strings. */
Status repository_file_names(const Repository *repository, const char ***names, size_t *count);
/* Writes the address from which the file is fetched. */
Status repository_url(const Repository *repository, const char *name, char url[URL_BYTES]);
/* Puts "hf:OWNER/NAME/name" before the message of a failure. `name` may be NULL. */
Status repository_blame(const Repository *repository, const char *name, Status status);

/* Returns whether the text, which may be NULL, is exactly this many lower-case hexadecimal digits. */
bool is_hex_word(const char *text, size_t digits);
/* Returns whether the name is a relative path with no empty, "." or ".." step and no control character. */
bool is_plain_path(const char *name);

#endif
