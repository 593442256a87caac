/* The models that clients may ask for. The list is made once, at the start, and a client's name is only ever
 * compared with it. So no name can become a path. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_CATALOG_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_CATALOG_H

#include <stdatomic.h>
#include <stddef.h>

typedef struct {
    char *name;          /* valid UTF-8 */
    char *path;          /* as offload_model_open takes it */
    atomic_uint context; /* that it had when it was last loaded, or 0 */
} ServedModel;

/* Starts zeroed. The first model answers requests that name none. */
typedef struct {
    ServedModel *models;
    size_t count;
} Catalog;

/* These return an exit status, having said what failed. */

/* With no `name`, the model is called after its path. A name that is taken is an error. */
int catalog_add(Catalog *catalog, const char *name, const char *path);
/* Takes the value of --add-model, NAME=MODEL. */
int catalog_add_pair(Catalog *catalog, const char *pair);
/* Adds the folder's GGUF files, packs, and subfolders that hold a model, in the order of their names. */
int catalog_add_folder(Catalog *catalog, const char *folder);

/* Returns NULL if no model has this name. */
ServedModel *catalog_find(const Catalog *catalog, const char *name, size_t length);
void catalog_free(Catalog *catalog);

#endif
