/* Reads settings from config.json or a GGUF's metadata, and checks their types. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "runtime/builder/builder.h"

enum { MAX_KEY_BYTES = 160 };

typedef struct {
    char name[MAX_KEY_BYTES];
    const json_t *value;
} Setting;

/* Returns the value at a dotted path such as "rope_scaling.factor", or NULL. */
static const json_t *follow_path(const json_t *object, const char *path) {
    for (const char *dot = strchr(path, '.'); dot; dot = strchr(path, '.')) {
        char key[MAX_KEY_BYTES];
        snprintf(key, sizeof key, "%.*s", (int)(dot - path), path);
        object = json_object_get(object, key);
        path = dot + 1;
    }
    return json_object_get(object, path);
}

/* Returns the first of the spellings that has a value. */
static Setting find_whole(const NetworkBuilder *builder, const char *keys) {
    Setting setting = {0};
    while (!setting.value && *keys) {
        size_t length = strcspn(keys, "|");
        if (builder_reads_gguf(builder)) {
            snprintf(setting.name, sizeof setting.name, "%s.%.*s", builder->architecture, (int)length, keys);
            setting.value = json_object_get(builder->source->config, setting.name);
        } else {
            snprintf(setting.name, sizeof setting.name, "%.*s", (int)length, keys);
            setting.value =
                follow_path(json_object_get(builder->source->config, "text_config"), setting.name);
            if (!setting.value)
                setting.value = follow_path(builder->source->config, setting.name);
        }
        if (json_is_null(setting.value))
            setting.value = NULL;
        keys += length;
        if (*keys == '|')
            keys++;
    }
    return setting;
}

static void fail_setting(NetworkBuilder *builder, const Setting *setting, const char *rule) {
    builder_fail(builder, STATUS_DAMAGED, "%s in %s must be %s", setting->name,
                 builder_reads_gguf(builder) ? "its metadata" : "config.json", rule);
}

/* Finds a setting as find_whole does. Within a layer, it takes that layer's entry of a list. */
static Setting find_setting(NetworkBuilder *builder, const char *keys) {
    Setting setting = find_whole(builder, keys);
    if (builder->layer == NO_LAYER || !json_is_array(setting.value))
        return setting;
    setting.value = json_array_get(setting.value, (size_t)builder->layer);
    if (!setting.value)
        fail_setting(builder, &setting, "a list with an entry for each layer");
    return setting;
}

const json_t *config_value(const NetworkBuilder *builder, const char *keys) {
    return find_whole(builder, keys).value;
}

uint32_t config_count_or(NetworkBuilder *builder, const char *keys, uint32_t fallback) {
    Setting setting = find_setting(builder, keys);
    double number = json_number_value(setting.value);
    if (setting.value &&
        (!json_is_number(setting.value) || number < 0 || number > UINT32_MAX || number != floor(number))) {
        fail_setting(builder, &setting, "a whole number that is not negative");
        return fallback;
    }
    return number > 0 ? (uint32_t)number : fallback;
}

uint32_t config_count(NetworkBuilder *builder, const char *keys) {
    uint32_t count = config_count_or(builder, keys, 0);
    Setting setting = find_setting(builder, keys);
    if (!setting.value)
        builder_fail(builder, STATUS_DAMAGED, "%s lacks %s",
                     builder_reads_gguf(builder) ? "its metadata" : "config.json", keys);
    else if (count == 0 || count > MAX_DIMENSION)
        fail_setting(builder, &setting, "from 1 to 4194304");
    return builder_ok(builder) ? count : 1;
}

float config_real_or(NetworkBuilder *builder, const char *keys, float fallback) {
    Setting setting = find_setting(builder, keys);
    if (json_is_number(setting.value) && fabs(json_number_value(setting.value)) <= FLT_MAX)
        return (float)json_number_value(setting.value);
    if (setting.value)
        fail_setting(builder, &setting, "a number");
    return fallback;
}

bool config_flag_or(NetworkBuilder *builder, const char *keys, bool fallback) {
    Setting setting = find_setting(builder, keys);
    if (setting.value && !json_is_boolean(setting.value))
        fail_setting(builder, &setting, "true or false");
    return setting.value ? json_is_true(setting.value) : fallback;
}

const char *config_text_or(NetworkBuilder *builder, const char *keys, const char *fallback) {
    Setting setting = find_setting(builder, keys);
    if (setting.value && !json_is_string(setting.value))
        fail_setting(builder, &setting, "a string");
    return json_is_string(setting.value) ? json_string_value(setting.value) : fallback;
}

int config_layer_place(const NetworkBuilder *builder, const char *keys) {
    const json_t *numbers = config_value(builder, keys);
    for (size_t i = 0; i < json_array_size(numbers); i++) {
        const json_t *number = json_array_get(numbers, i);
        if (json_is_integer(number) && json_integer_value(number) == builder->layer)
            return (int)i;
    }
    return -1;
}

void config_refuse(NetworkBuilder *builder, const char *keys) {
    Setting setting = find_setting(builder, keys);
    bool zero = json_is_number(setting.value) && json_number_value(setting.value) == 0;
    if (setting.value && !json_is_false(setting.value) && !zero)
        builder_fail(builder, STATUS_UNSUPPORTED, "the option %s is not supported for %s models",
                     setting.name, builder->network->family);
}
