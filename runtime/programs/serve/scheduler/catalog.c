#include "runtime/programs/serve/scheduler/catalog.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/api/blob.h"

#define GGUF_ENDING ".gguf"
/* These are patterns for fnmatch, in which each character matches one of the name's. */
#define PART_NUMBER "?????"
#define FIRST_PART_ENDING "-00001-of-" PART_NUMBER GGUF_ENDING
#define ANY_PART_ENDING "-" PART_NUMBER "-of-" PART_NUMBER GGUF_ENDING
#define PACK_MAGIC "OFFLPACK"

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0;
}

ServedModel *catalog_find(const Catalog *catalog, const char *name, size_t length) {
    for (size_t i = 0; i < catalog->count; i++) {
        ServedModel *model = &catalog->models[i];
        if (strlen(model->name) == length && memcmp(model->name, name, length) == 0)
            return model;
    }
    return NULL;
}

static int add_model(Catalog *catalog, const char *name, size_t length, const char *path) {
    ServedModel *models = realloc(catalog->models, (catalog->count + 1) * sizeof *models);
    if (!models)
        return CONSOLE_FAIL("out of memory");
    catalog->models = models;
    json_t *mended = lossy_string(name, length);
    if (!mended)
        return CONSOLE_FAIL("out of memory");
    const ServedModel *namesake =
        catalog_find(catalog, json_string_value(mended), json_string_length(mended));
    ServedModel *added = &models[catalog->count];
    *added = (ServedModel){.name = strdup(json_string_value(mended)), .path = strdup(path)};
    catalog->count++;
    json_decref(mended);
    if (!added->name || !added->path)
        return CONSOLE_FAIL("out of memory");
    if (namesake)
        return CONSOLE_FAIL("%s and %s would both be called '%s'; rename one", namesake->path, path,
                            added->name);
    return EXIT_DONE;
}

int catalog_add(Catalog *catalog, const char *name, const char *path) {
    if (name)
        return add_model(catalog, name, strlen(name), path);
    const char *end = path + strlen(path);
    while (end > path + 1 && end[-1] == '/')
        end--;
    const char *start = end;
    while (start > path && start[-1] != '/')
        start--;
    if (matches("?*" GGUF_ENDING, start))
        end -= strlen(GGUF_ENDING);
    return add_model(catalog, start, (size_t)(end - start), path);
}

int catalog_add_pair(Catalog *catalog, const char *pair) {
    size_t length = strcspn(pair, "=");
    return add_model(catalog, pair, length, pair + length + 1);
}

/* ---- A folder of models ---- */

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* A split model is opened through its first part. An "mmproj" file is llama.cpp's image encoder. */
static int is_gguf_model(const struct dirent *entry) {
    const char *name = entry->d_name;
    if (!is_visible(entry) || !matches("*" GGUF_ENDING, name) || matches("mmproj*", name))
        return false;
    return matches("?*" FIRST_PART_ENDING, name) || !matches("*" ANY_PART_ENDING, name);
}

static bool is_finished_pack(const char *path) {
    FILE *file = matches("*.partial", path) ? NULL : fopen(path, "rbe");
    if (!file)
        return false;
    char magic[sizeof PACK_MAGIC - 1];
    bool is_pack = fread(magic, sizeof magic, 1, file) == 1 && memcmp(magic, PACK_MAGIC, sizeof magic) == 0;
    fclose(file);
    return is_pack;
}

static void free_entries(struct dirent **entries, int count) {
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free((void *)entries);
}

static bool join(char path[PATH_MAX], const char *folder, const char *name) {
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

/* Finds the model of a subfolder: its one GGUF, or else the folder itself if it has a config.json. */
static bool find_in_subfolder(const char *folder, char path[PATH_MAX]) {
    struct dirent **ggufs = NULL;
    int count = scandir(folder, &ggufs, is_gguf_model, alphasort);
    bool has_gguf = count == 1 && join(path, folder, ggufs[0]->d_name);
    free_entries(ggufs, count);
    if (has_gguf)
        return true;
    struct stat facts;
    if (count <= 0 && join(path, folder, "config.json") && stat(path, &facts) == 0)
        return join(path, folder, "");
    if (count > 1)
        console_say("%s: skipped, because it holds several models; name them with --add-model", folder);
    return false;
}

static int add_entry(Catalog *catalog, const char *folder, const struct dirent *entry,
                     size_t named_by_flags) {
    const char *name = entry->d_name;
    size_t length = strlen(name);
    char path[PATH_MAX];
    char inner_path[PATH_MAX];
    struct stat facts;
    if (!join(path, folder, name) || stat(path, &facts) != 0)
        return EXIT_DONE;
    if (S_ISDIR(facts.st_mode)) {
        if (!find_in_subfolder(path, inner_path))
            return EXIT_DONE;
    } else if (S_ISREG(facts.st_mode) && is_gguf_model(entry)) {
        length -= strlen(matches("*" FIRST_PART_ENDING, name) ? FIRST_PART_ENDING : GGUF_ENDING);
    } else if (!S_ISREG(facts.st_mode) || !is_finished_pack(path)) {
        return EXIT_DONE;
    }
    /* -m often names one of the folder's models, to have it loaded at the start. */
    const ServedModel *namesake = catalog_find(catalog, name, length);
    if (namesake && namesake < catalog->models + named_by_flags)
        return EXIT_DONE;
    return add_model(catalog, name, length, S_ISDIR(facts.st_mode) ? inner_path : path);
}

int catalog_add_folder(Catalog *catalog, const char *folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_visible, alphasort);
    if (count < 0)
        return CONSOLE_FAIL("%s: cannot list the models there: %s", folder, strerror(errno));
    size_t named_by_flags = catalog->count;
    int status = EXIT_DONE;
    for (int i = 0; i < count && status == EXIT_DONE; i++)
        status = add_entry(catalog, folder, entries[i], named_by_flags);
    free_entries(entries, count);
    if (status == EXIT_DONE && catalog->count == 0)
        return CONSOLE_FAIL("%s: holds no GGUF file, pack or folder with a model", folder);
    return status;
}

void catalog_free(Catalog *catalog) {
    for (size_t i = 0; i < catalog->count; i++) {
        free(catalog->models[i].name);
        free(catalog->models[i].path);
    }
    free(catalog->models);
}
