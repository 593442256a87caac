/* The public calls that list and delete downloaded models. */
#include "formats/hub/hub.h"
#include "runtime/api.h"

offload_status offload_download_list(void (*visit)(void *user, const char *name, uint64_t bytes),
                                     void *user) {
    return public_status(hub_list_cached(visit, user));
}

offload_status offload_download_remove(const char *name, uint64_t *freed_bytes) {
    return public_status(hub_remove_cached(name, freed_bytes));
}
