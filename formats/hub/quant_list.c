/* Lists the GGUF models that a repository offers, with their sizes. */
#include <stdlib.h>
#include <string.h>

#include "formats/hub/hub.h"
#include "formats/hub/quant.h"
#include "formats/hub/resolve.h"

static uint64_t bytes_of_all_parts(const Repository *repository, const char *first_part) {
    GgufName first;
    gguf_name_parse(first_part, &first);
    uint64_t bytes = repository_known_file(repository, first_part).size;
    for (unsigned part = 2; part <= first.part_count; part++) {
        char name[PATH_MAX];
        gguf_part_name(&first, part, name, sizeof name);
        bytes += repository_known_file(repository, name).size;
    }
    return bytes;
}

static int smallest_first(const void *a, const void *b) {
    const HubQuant *first = a;
    const HubQuant *second = b;
    if (first->bytes == second->bytes)
        return strcmp(first->name, second->name);
    return first->bytes < second->bytes ? -1 : 1;
}

static Status collect_quants(const Repository *repository, HubQuant *quants, size_t *count) {
    const char **names;
    size_t name_count;
    TRY(repository_file_names(repository, &names, &name_count));
    Status status = STATUS_OK;
    for (size_t i = 0; i < name_count && status == STATUS_OK; i++) {
        char label[PATH_MAX];
        if (!quant_label(names, name_count, i, label))
            continue;
        HubQuant quant = {.name = strdup(label), .bytes = bytes_of_all_parts(repository, names[i])};
        quants[*count] = quant;
        *count += 1;
        if (!quant.name)
            status = FAIL_NO_MEMORY();
    }
    free(names);
    return status;
}

Status hub_list_quants(const char *spec, HubQuant **quants, size_t *count) {
    *quants = NULL;
    *count = 0;
    Repository *repository;
    TRY(repository_open_listing(spec, &repository));
    size_t found_count = 0;
    HubQuant *found = calloc(json_object_size(repository->files) + 1, sizeof *found);
    Status status = found ? collect_quants(repository, found, &found_count) : FAIL_NO_MEMORY();
    repository_close(repository);
    if (status != STATUS_OK) {
        hub_free_quants(found, found_count);
        return status;
    }
    qsort(found, found_count, sizeof *found, smallest_first);
    *quants = found;
    *count = found_count;
    return STATUS_OK;
}

void hub_free_quants(HubQuant *quants, size_t count) {
    for (size_t i = 0; i < count; i++)
        free(quants[i].name);
    free(quants);
}
