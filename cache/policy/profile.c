#include "cache/policy/profile.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "io/file.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is written as it lies in memory");

enum {
    VERSION = 1,
    /* When a layer has counted this many tokens its counts are halved, so that old usage fades. */
    MOST_TOKENS = 32768,
    /* Earlier runs together weigh no more than this many tokens of the present one. */
    MOST_LOADED_TOKENS = 8192,
};

static const char MAGIC[8] = {'O', 'F', 'L', 'D', 'P', 'R', 'O', 'F'};

typedef struct {
    char magic[8];
    uint64_t checksum; /* of everything after it */
    uint32_t version, layers, experts, top_k;
    uint64_t model_id;
    float tokens;
    uint32_t reserved;
    float usage[];
} Image;
_Static_assert(sizeof(Image) == 48, "the header has no padding");

struct Profile {
    CacheShape shape;
    float *tokens; /* for each layer */
    float *counts; /* for each key */
    Image *image;  /* the file's content; also holds what profile_usage returns */
};

static size_t key_count(CacheShape shape) {
    return (size_t)shape.layers * shape.experts;
}

static size_t image_bytes(CacheShape shape) {
    return sizeof(Image) + key_count(shape) * sizeof(float);
}

size_t profile_bytes(CacheShape shape) {
    return sizeof(Profile) + image_bytes(shape) + (shape.layers + key_count(shape)) * sizeof(float);
}

Status profile_create(CacheShape shape, Profile **profile) {
    Profile *self = *profile = calloc(1, profile_bytes(shape));
    if (!self)
        return FAIL_NO_MEMORY();
    self->shape = shape;
    self->image = (Image *)(self + 1);
    self->counts = self->image->usage + key_count(shape);
    self->tokens = self->counts + key_count(shape);
    return STATUS_OK;
}

void profile_destroy(Profile *profile) {
    free(profile);
}

void profile_record(Profile *profile, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    CacheShape shape = profile->shape;
    float *counts = profile->counts + (size_t)layer * shape.experts;
    if (profile->tokens[layer] >= MOST_TOKENS) {
        profile->tokens[layer] /= 2;
        for (uint32_t expert = 0; expert < shape.experts; expert++)
            counts[expert] /= 2;
    }
    profile->tokens[layer] += (float)tokens;
    for (size_t i = 0; i < (size_t)tokens * shape.top_k; i++)
        counts[routes[i]]++;
}

const float *profile_usage(Profile *profile) {
    for (size_t key = 0; key < key_count(profile->shape); key++) {
        float tokens = profile->tokens[key / profile->shape.experts];
        float share = tokens > 0 ? profile->counts[key] / tokens : 0;
        profile->image->usage[key] = share < 1 ? share : 1;
    }
    return profile->image->usage;
}

static bool find_path(uint64_t model_id, char path[PATH_MAX]) {
    char name[32];
    snprintf(name, sizeof name, "%016" PRIx64 ".profile", model_id);
    return user_cache_path(name, path);
}

static uint64_t image_checksum(const Profile *profile) {
    size_t start = offsetof(Image, version);
    return XXH3_64bits((const char *)profile->image + start, image_bytes(profile->shape) - start);
}

static bool image_is_sound(const Profile *profile, uint64_t model_id) {
    const Image *image = profile->image;
    CacheShape shape = profile->shape;
    bool sound = memcmp(image->magic, MAGIC, sizeof MAGIC) == 0 && image->version == VERSION &&
                 image->checksum == image_checksum(profile) && image->model_id == model_id &&
                 image->layers == shape.layers && image->experts == shape.experts &&
                 image->top_k == shape.top_k && image->tokens > 0;
    for (size_t key = 0; sound && key < key_count(shape); key++)
        sound = image->usage[key] >= 0 && image->usage[key] <= 1;
    return sound;
}

bool profile_load(Profile *profile, uint64_t model_id) {
    char path[PATH_MAX];
    File *file;
    if (!find_path(model_id, path) || file_open(path, &file) != STATUS_OK)
        return false;
    size_t size = image_bytes(profile->shape);
    bool whole = file->size == size && file_read(file, 0, profile->image, size) == STATUS_OK;
    file_close(file);
    if (!whole || !image_is_sound(profile, model_id))
        return false;

    const Image *image = profile->image;
    float tokens = image->tokens < MOST_LOADED_TOKENS ? image->tokens : MOST_LOADED_TOKENS;
    for (uint32_t layer = 0; layer < profile->shape.layers; layer++)
        profile->tokens[layer] = tokens;
    for (size_t key = 0; key < key_count(profile->shape); key++)
        profile->counts[key] = image->usage[key] * tokens;
    return true;
}

bool profile_save(Profile *profile, uint64_t model_id) {
    char path[PATH_MAX];
    if (profile->tokens[0] <= 0 || !find_path(model_id, path))
        return false;
    CacheShape shape = profile->shape;
    Image *image = profile->image;
    *image = (Image){.version = VERSION,
                     .layers = shape.layers,
                     .experts = shape.experts,
                     .top_k = shape.top_k,
                     .model_id = model_id,
                     .tokens = profile->tokens[0]};
    memcpy(image->magic, MAGIC, sizeof MAGIC);
    profile_usage(profile);
    image->checksum = image_checksum(profile);
    return make_parent_folders(path) == STATUS_OK &&
           file_replace(path, image, image_bytes(shape)) == STATUS_OK;
}
