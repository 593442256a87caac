#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "tests/fuzz/fuzz.h"

static char folder[PATH_MAX / 2];
static offload_model *model;

void fail_requirement(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: %s is false; the last error was: %s\n", file, line, condition,
            offload_last_error());
    abort();
}

Span take_part(Span *input) {
    Span part = {input->data, strnlen(input->data, input->length)};
    size_t taken = min_u64(part.length + 1, input->length);
    *input = (Span){input->data + taken, input->length - taken};
    return part;
}

char *take_text(Span *input) {
    Span part = take_part(input);
    char *text = strndup(part.data, part.length);
    REQUIRE(text);
    return text;
}

const char *scratch_folder(void) {
    return folder;
}

const char *scratch_file(const char *name, Span bytes, size_t size) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    REQUIRE(fd >= 0 && write(fd, bytes.data, bytes.length) == (ssize_t)bytes.length);
    REQUIRE(size <= bytes.length || ftruncate(fd, (off_t)size) == 0);
    close(fd);
    return path;
}

void scratch_clear(void) {
    DIR *listing = opendir(folder);
    REQUIRE(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}

offload_model *standing_model(void) {
    offload_model_options options = {
        .size = sizeof options, .context = 256, .threads = 1, .device = "cpu", .no_profile = true};
    const char *path = getenv("OFFLOAD_FUZZ_MODEL");
    REQUIRE(model || (path && offload_model_open(path, &options, &model) == OFFLOAD_OK));
    return model;
}

static void finish(void) {
    offload_model_close(model);
    scratch_clear();
    rmdir(folder);
}

static void drop_note(void *user, const char *line) {
    (void)user, (void)line;
}

Target *fuzz_start(const char *name) {
    static const struct {
        const char *name;
        Target *run;
    } targets[] = {
        {"gguf", fuzz_gguf},     {"safetensors", fuzz_safetensors},
        {"pack", fuzz_pack},     {"state", fuzz_state},
        {"trace", fuzz_trace},   {"tokenizer", fuzz_tokenizer},
        {"jinja", fuzz_jinja},   {"reply", fuzz_reply},
        {"schema", fuzz_schema}, {"api", fuzz_api},
    };
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/offload-fuzz-XXXXXX", parent ? parent : "/tmp");
    REQUIRE(mkdtemp(folder) && atexit(finish) == 0);
    offload_set_note_handler(drop_note, NULL);
    for (size_t i = 0; name && i < COUNT_OF(targets); i++)
        if (strcmp(name, targets[i].name) == 0)
            return targets[i].run;
    fprintf(stderr, "there is no fuzz target named '%s'\n", name ? name : "");
    exit(2);
}
