/* The entry points of libFuzzer, for the target that OFFLOAD_FUZZ_TARGET names. Half the mutations of an
 * input that holds JSON change one of its values, since changed bytes seldom get past jansson. */
#include <jansson.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

enum { MAX_PARTS = 4, MAX_STRING = 512 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static Target *target;
    if (!target)
        target = fuzz_start(getenv("OFFLOAD_FUZZ_TARGET"));
    target((Span){(const char *)data, size});
    return 0;
}

/* A member of an object or an element of a list. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} Member;

static size_t member_count(const json_t *value) {
    return json_object_size(value) + json_array_size(value);
}

static Member random_member(json_t *parent, uint64_t *random) {
    Member member = {.parent = parent, .index = random_below(random, (uint32_t)member_count(parent))};
    void *at = json_object_iter(parent);
    for (size_t i = 0; at && i < member.index; i++)
        at = json_object_iter_next(parent, at);
    member.key = json_object_iter_key(at);
    member.value = at ? json_object_iter_value(at) : json_array_get(parent, member.index);
    bool deeper = member_count(member.value) > 0 && random_below(random, 5) > 0;
    return deeper ? random_member(member.value, random) : member;
}

static json_t *changed_scalar(const json_t *value, uint64_t *random) {
    static const char *const odd[] = {
        "null",       "true",  "false",       "0",
        "1",          "-1",    "3",           "33",
        "\"\"",       "65536", "2147483647",  "4294967295",
        "4294967296", "1e300", "1e-300",      "9223372036854775807",
        "0.5",        "[]",    "{}",          "[null]",
        "[[]]",       "[0,0]", "\"\\u0000\"", "-9223372036854775808",
    };
    if (json_is_string(value) && random_below(random, 3) > 0) {
        char text[MAX_STRING];
        size_t length = min_u64(json_string_length(value), sizeof text);
        memcpy(text, json_string_value(value), length);
        return json_stringn(text,
                            LLVMFuzzerMutate((uint8_t *)text, length, min_u64(length + 16, sizeof text)));
    }
    if (json_is_integer(value) && random_below(random, 2) > 0) {
        uint64_t old = (uint64_t)json_integer_value(value), near[] = {old + 1, old - 1, old * 2, old / 2};
        return json_integer((json_int_t)near[random_below(random, COUNT_OF(near))]);
    }
    return json_loads(odd[random_below(random, COUNT_OF(odd))], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static void change_member(json_t *root, uint64_t *random) {
    Member at = random_member(root, random), other = random_member(root, random);
    uint32_t kind = random_below(random, 8);
    json_t *value = kind == 0  ? NULL
                    : kind < 4 ? json_deep_copy(other.value)
                               : changed_scalar(at.value, random);
    if (!value && at.key)
        json_object_del(at.parent, at.key);
    else if (!value)
        json_array_remove(at.parent, at.index);
    else if (at.key)
        json_object_set_new(at.parent, kind < 3 && other.key ? other.key : at.key, value);
    else if (kind < 3)
        json_array_insert_new(at.parent, at.index, value);
    else
        json_array_set_new(at.parent, at.index, value);
}

/* The new size, or 0 if the part is not JSON or would not fit. */
static size_t change_json(char *data, size_t size, size_t room, Span part, uint64_t *random) {
    json_t *root = json_loadb(part.data, part.length, JSON_ALLOW_NUL, NULL);
    if (member_count(root) > 0)
        change_member(root, random);
    char *text = root ? json_dumps(root, JSON_COMPACT) : NULL;
    json_decref(root);
    size_t start = (size_t)(part.data - data), rest = size - start - part.length;
    size_t length = text ? strlen(text) : 0, changed = text ? start + length + rest : 0;
    if (text && changed <= room) {
        memmove(data + start + length, part.data + part.length, rest);
        memcpy(data + start, text, length); /* NOLINT(bugprone-not-null-terminated-result) */
    }
    free(text);
    return changed <= room ? changed : 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    uint64_t random = seed;
    Span parts[MAX_PARTS], rest = {(const char *)data, size};
    uint32_t count = 0;
    while (rest.length > 0 && count < MAX_PARTS)
        parts[count++] = take_part(&rest);
    size_t changed = 0;
    if (count > 0 && random_below(&random, 2))
        changed = change_json((char *)data, size, room, parts[random_below(&random, count)], &random);
    return changed ? changed : LLVMFuzzerMutate(data, size, room);
}
