/* Opens a pack, or several copies of one, as a ModelSource. The files that are attached to it, such as
 * config.json, are presented as a Folder. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/gguf/gguf.h"
#include "formats/gguf/header.h"
#include "formats/json.h"
#include "formats/pack/index.h"
#include "formats/pack/pack.h"

typedef struct {
    char *name;
    uint64_t start, size; /* within the bytes that the segments make up */
} AttachedEntry;

typedef struct {
    Folder folder;
    char *path;
    SegmentMap *map;
    size_t count;
    AttachedEntry files[];
} PackFolder;

typedef struct {
    SegmentMap *map;
    uint64_t start;
} AttachedFile;

static Status read_attached(const File *file, uint64_t offset, void *data, size_t size) {
    const AttachedFile *attached = file->remote_state;
    return segments_read(attached->map, attached->start + offset, data, size);
}

static void close_attached(File *file) {
    segments_release(((AttachedFile *)file->remote_state)->map);
    free(file->remote_state);
}

static Status open_attached(Folder *folder, const char *name, File **file) {
    static const RemoteFileOps ops = {read_attached, close_attached};
    const PackFolder *pack = (PackFolder *)folder;
    const AttachedEntry *found = pack->files;
    while (found < pack->files + pack->count && strcmp(found->name, name) != 0)
        found++;
    if (found == pack->files + pack->count)
        return FAIL(STATUS_NOT_FOUND, "%s: the pack holds no %s", pack->path, name);
    char *path;
    if (asprintf(&path, "%s(%s)", pack->path, name) < 0)
        return FAIL_NO_MEMORY();
    AttachedFile *state = malloc(sizeof *state);
    Status status = state ? file_open_remote(path, found->size, &ops, state, file) : FAIL_NO_MEMORY();
    free(path);
    if (status != STATUS_OK) {
        free(state);
        return status;
    }
    *state = (AttachedFile){pack->map, found->start};
    pack->map->users++;
    return STATUS_OK;
}

static void close_folder(Folder *folder) {
    PackFolder *pack = (PackFolder *)folder;
    for (size_t i = 0; i < pack->count; i++)
        free(pack->files[i].name);
    segments_release(pack->map);
    free(pack->path);
    free(pack);
}

const char *pack_attached_name(const ModelSource *source, size_t number) {
    const PackFolder *pack = (const PackFolder *)source->folder;
    return number < pack->count ? pack->files[number].name : NULL;
}

/* Replaces the source's folder with one that holds the pack's attached files. */
static Status replace_folder(ModelSource *source, const PackIndex *index) {
    size_t count = 0;
    for (size_t i = 0; i < index->entry_count; i++)
        if (index->entries[i].is_file)
            count++;
    PackFolder *pack = calloc(1, sizeof *pack + count * sizeof(AttachedEntry));
    if (!pack)
        return FAIL_NO_MEMORY();
    pack->path = strdup(source->path);
    pack->folder = (Folder){.path = pack->path, .open_file = open_attached, .close = close_folder};
    pack->map = index->map;
    pack->map->users++;
    folder_close(source->folder);
    source->folder = &pack->folder;
    for (const IndexEntry *entry = index->entries; entry < index->entries + index->entry_count; entry++) {
        if (!entry->is_file)
            continue;
        const Tensor *file = &entry->tensor;
        char *name = strdup(file->name);
        if (!name)
            return FAIL_NO_MEMORY();
        pack->files[pack->count] =
            (AttachedEntry){.name = name, .start = file->data.offset, .size = file->data.length};
        pack->count++;
    }
    return pack->path ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status read_config(ModelSource *source, SourceScope scope) {
    if (source->naming == NAMING_TRANSFORMERS)
        return scope == SOURCE_WHOLE ? json_read_named(source->folder, "config.json", &source->config)
                                     : STATUS_OK;
    File *file;
    TRY(folder_open_file(source->folder, PACK_GGUF_HEADER_NAME, &file));
    Status status = gguf_read_header(file, NULL, &source->config);
    file_close(file);
    return status;
}

static Status fill_source(ModelSource *source, const PackHeader *header, const PackIndex *index,
                          SourceScope scope) {
    source->naming = header->naming == PACK_NAMING_GGUF ? NAMING_GGUF : NAMING_TRANSFORMERS;
    source->stated_fingerprint = header->fingerprint;
    source->files = calloc(1, sizeof *source->files);
    if (!source->files)
        return FAIL_NO_MEMORY();
    TRY(file_open_segmented(source->path, index->map, &source->files[0]));
    source->file_count = 1;
    for (size_t i = 0; scope == SOURCE_WHOLE && i < index->entry_count; i++) {
        Tensor tensor = index->entries[i].tensor;
        tensor.data.file = source->files[0];
        if (!index->entries[i].is_file)
            TRY(source_add_tensor(source, &tensor));
    }
    TRY(replace_folder(source, index));
    return read_config(source, scope);
}

/* The copies that have been accepted so far. */
typedef struct {
    PackHeader header;
    const char *header_path; /* of the first copy with a sound header, usable or not */
    PackIndex index;         /* its map is NULL until there is a first */
} PackOpening;

static bool is_gguf(const File *file) {
    char magic[sizeof GGUF_MAGIC] = "";
    return file_read(file, 0, magic, sizeof magic - 1) == STATUS_OK && strcmp(magic, GGUF_MAGIC) == 0;
}

/* Checks that the file is the same pack as the earlier copies, and reads the index from the first usable one.
 * Returns STATUS_INVALID if the file is no copy at all, as opposed to a damaged one. */
static Status check_copy(PackOpening *opening, const File *file, const char *path) {
    PackHeader header;
    if (is_gguf(file))
        return FAIL(STATUS_INVALID, "%s: only packs can be mirrored; make them with offload-pack --mirror",
                    file->path);
    Status status = pack_read_header(file, &header);
    /* The header's checksum covers the index's, which covers those of all segments. */
    if (header.checksum == pack_header_checksum(&header)) {
        if (opening->header_path && header.checksum != opening->header.checksum)
            return FAIL(STATUS_INVALID, "%s: a different pack from %s; a mirror must be an exact copy",
                        file->path, opening->header_path);
        opening->header = header;
        if (!opening->header_path)
            opening->header_path = path;
    }
    if (status != STATUS_OK || opening->index.map)
        return status;
    return pack_read_index(file, &header, &opening->index);
}

/* Takes over the file, on failure too. */
static Status add_copy(PackOpening *opening, File *file, const char *path) {
    Status status = check_copy(opening, file, path);
    if (status != STATUS_OK) {
        file_close(file);
        return status;
    }
    Copies *copies = &opening->index.map->copies;
    copies->each[copies->count++].file = file;
    return STATUS_OK;
}

Status pack_read(ModelSource *source, const char *name, SourceScope scope) {
    PackOpening opening = {0};
    File *file;
    TRY(folder_open_file(source->folder, name, &file));
    TRY(add_copy(&opening, file, source->path));
    Status status = fill_source(source, &opening.header, &opening.index, scope);
    pack_index_release(&opening.index);
    return status;
}

static Status open_copies(PackOpening *opening, const char *const *paths, size_t count) {
    uint32_t unusable = 0;
    for (size_t i = 0; i < count; i++) {
        File *file;
        Status status = file_open(paths[i], &file);
        if (status == STATUS_INVALID)
            return FAIL(status, "%s; only packs can be mirrored", error_message());
        if (status == STATUS_OK)
            status = add_copy(opening, file, paths[i]);
        if (status == STATUS_OK)
            continue;
        if (status == STATUS_INVALID || status == STATUS_NO_MEMORY)
            return status;
        unusable++;
        if (unusable == count)
            return FAIL(status, "%s; no copy of the pack can be used", error_message());
        report_note("%s; carrying on without this copy", error_message());
    }
    if (!opening->index.map)
        return FAIL(STATUS_INVALID, "no pack is named");
    opening->index.map->copies.unusable = unusable;
    return STATUS_OK;
}

Status pack_read_copies(ModelSource *source, const char *const *paths, size_t count, SourceScope scope) {
    PackOpening opening = {0};
    Status status = open_copies(&opening, paths, count);
    if (status == STATUS_OK) {
        source->path = strdup(opening.index.map->copies.each[0].file->path);
        if (!source->path)
            status = FAIL_NO_MEMORY();
    }
    if (status == STATUS_OK)
        status = fill_source(source, &opening.header, &opening.index, scope);
    pack_index_release(&opening.index);
    return status;
}
