/* Converts JSON to template values. This is where strings are marked as foreign. */
#include "io/base/json.h"
#include "runtime/text/jinja/value.h"

static Value convert_string(JinjaRun *run, const char *data, size_t length, JsonPlace place) {
    if (length > JINJA_MAX_TEXT)
        run_fail(run, STATUS_INVALID, "a string is longer than %d MiB", JINJA_MAX_TEXT >> 20);
    bool trusted = place.trust && place.trust(place.variable, place.key, place.depth, data, length);
    Text text = {.data = data, .length = (uint32_t)length, .all_foreign = !trusted};
    return text_value(place.copy ? text_copy(run, text) : text);
}

static Value convert_container(JinjaRun *run, const json_t *json, JsonPlace place) {
    Value result = container_value(run, json_is_array(json) ? VALUE_LIST : VALUE_DICT);
    run_enter(run);
    place.depth++;
    place.key = "";
    for (size_t i = 0; i < json_array_size(json); i++)
        list_add(run, result.list, value_from_json(run, json_array_get(json, i), place));
    JsonPlace key_place = place;
    json_t *member;
    json_object_foreach((json_t *)json, place.key, member) {
        list_add(run, result.list, convert_string(run, place.key, strlen(place.key), key_place));
        list_add(run, result.list, value_from_json(run, member, place));
    }
    run_leave(run);
    return result;
}

Value value_from_json(JinjaRun *run, const json_t *json, JsonPlace place) {
    switch (json_typeof(json)) {
    case JSON_OBJECT:
    case JSON_ARRAY: return convert_container(run, json, place);
    case JSON_STRING: return convert_string(run, json_string_value(json), json_string_length(json), place);
    case JSON_INTEGER: return integer_value(json_integer_value(json));
    case JSON_REAL: return float_value(json_real_value(json));
    case JSON_NULL: return NONE;
    default: return boolean_value(json_is_true(json));
    }
}

static bool trust_all(const char *variable, const char *key, int depth, const char *text, size_t length) {
    (void)variable, (void)key, (void)depth, (void)text, (void)length;
    return true;
}

Value value_parse_json(JinjaRun *run, Text text) {
    run_charge(run, text.length);
    Status status = json_load_text(text.data, text.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &run->parsed);
    if (status != STATUS_OK)
        run_fail(run, status == STATUS_DAMAGED ? STATUS_INVALID : status, "from_json: %s", error_message());
    bool foreign = text_any_foreign(text);
    Value value =
        value_from_json(run, run->parsed, (JsonPlace){.trust = foreign ? NULL : trust_all, .copy = true});
    json_decref(run->parsed);
    run->parsed = NULL;
    return value;
}
