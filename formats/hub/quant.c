#include "formats/hub/quant.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"

#define DEFAULT_QUANT "Q4_K_M"
#define PART_PATTERN "-#####-of-#####"

enum { CHOICES_BYTES = 1000 };

typedef struct {
    const char *text;
    size_t length;
} NamePart;

typedef enum { MATCH_NONE, MATCH_ENDING, MATCH_TYPE, MATCH_FILE_NAME, MATCH_PATH } QuantMatch;

/* In a pattern, # is a digit, and case is ignored. */
static bool starts_like(const char *text, const char *pattern) {
    for (; *pattern; text++, pattern++)
        if (*pattern == '#' ? !isdigit((uint8_t)*text) : tolower((uint8_t)*text) != *pattern)
            return false;
    return true;
}

bool gguf_name_parse(const char *name, GgufName *parsed) {
    size_t length = strlen(name), ending = strlen(PART_PATTERN);
    if (length < 5 || strcasecmp(name + length - 5, ".gguf") != 0)
        return false;
    length -= 5;
    *parsed = (GgufName){.whole = name, .stem_length = length, .part = 1, .part_count = 1};
    if (length >= ending && starts_like(name + length - ending, PART_PATTERN))
        *parsed = (GgufName){.whole = name,
                             .stem_length = length - ending,
                             .part = (unsigned)strtoul(name + length - ending + 1, NULL, 10),
                             .part_count = (unsigned)strtoul(name + length - 5, NULL, 10)};
    return true;
}

void gguf_part_name(const GgufName *split, unsigned part, char *name, size_t size) {
    snprintf(name, size, "%.*s-%05u%s", (int)split->stem_length, split->whole, part,
             split->whole + split->stem_length + strlen("-#####"));
}

static const char *base_name(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

static bool starts_like_type(const char *text) {
    static const char *const patterns[] = {"q#",   "iq#",  "tq#",  "f16",   "f32",
                                           "bf16", "fp16", "fp32", "mxfp#", "nvfp#"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (starts_like(text, patterns[i]))
            return true;
    return false;
}

/* The last word of the path that looks like a type, with the "UD-" that marks a different recipe. */
static NamePart find_type(NamePart stem) {
    NamePart type = {"", 0};
    for (size_t at = 0; at < stem.length; at++) {
        if (at > 0 && isalnum((uint8_t)stem.text[at - 1]))
            continue;
        size_t end = at + (starts_like(stem.text + at, "ud-") ? 3 : 0);
        if (!starts_like_type(stem.text + end))
            continue;
        while (end < stem.length && (isalnum((uint8_t)stem.text[end]) || stem.text[end] == '_'))
            end++;
        type = (NamePart){stem.text + at, end - at};
        at = end;
    }
    return type;
}

/* Later parts, vision projectors and importance matrices are GGUF files too, but not models to choose. */
static bool find_model_stem(const char *name, NamePart *stem) {
    GgufName parsed;
    if (!gguf_name_parse(name, &parsed) || parsed.part != 1 || parsed.part_count == 0)
        return false;
    *stem = (NamePart){name, parsed.stem_length};
    return !strcasestr(base_name(name), "mmproj") &&
           !(strcasestr(base_name(name), "imatrix") && find_type(*stem).length == 0);
}

static QuantMatch match_quant(const char *name, const char *quant) {
    NamePart stem;
    if (!find_model_stem(name, &stem))
        return MATCH_NONE;
    if (strcmp(name, quant) == 0)
        return MATCH_PATH;
    if (strcasecmp(name, quant) == 0 || strcasecmp(base_name(name), quant) == 0)
        return MATCH_FILE_NAME;
    NamePart type = find_type(stem);
    size_t length = strlen(quant);
    if (type.length == length && strncasecmp(type.text, quant, length) == 0)
        return MATCH_TYPE;
    if (length > stem.length)
        return MATCH_NONE;
    const char *ending = name + stem.length - length;
    bool whole_word = ending == name || strchr("-./", ending[-1]);
    return whole_word && strncasecmp(ending, quant, length) == 0 ? MATCH_ENDING : MATCH_NONE;
}

static void add_choice(char choices[CHOICES_BYTES], NamePart choice) {
    size_t used = strlen(choices);
    if (used + choice.length + 8 < CHOICES_BYTES)
        sprintf(choices + used, "%s%.*s", used ? ", " : "", (int)choice.length, choice.text);
    else if (!strstr(choices, " ..."))
        memcpy(choices + used, " ...", 5);
}

Status quant_choose(const char *const *names, size_t count, const char *quant, const char **chosen) {
    const char *wanted = *quant ? quant : DEFAULT_QUANT;
    char types[CHOICES_BYTES] = "", matches[CHOICES_BYTES] = "";
    size_t model_count = 0, match_count = 0;
    QuantMatch best = MATCH_NONE;
    for (size_t i = 0; i < count; i++) {
        NamePart stem, whole = {names[i], strlen(names[i])};
        if (!find_model_stem(names[i], &stem))
            continue;
        model_count++;
        NamePart type = find_type(stem);
        add_choice(types, type.length ? type : whole);
        QuantMatch match = match_quant(names[i], wanted);
        if (match < best)
            continue;
        if (match > best)
            match_count = 0, *matches = '\0';
        best = match;
        match_count++;
        add_choice(matches, whole);
        *chosen = names[i];
    }
    if (model_count == 0)
        return FAIL(STATUS_NOT_FOUND,
                    *quant ? "the repository has no GGUF model; leave out ':%s', or name a GGUF repository"
                           : "the repository has no GGUF model, and no safetensors with a config.json%s",
                    quant);
    if (best == MATCH_NONE && (*quant || model_count > 1))
        return FAIL(STATUS_NOT_FOUND, "there is no %s file; after a colon, name one of: %s", wanted, types);
    if (match_count > 1)
        return FAIL(STATUS_INVALID, "several files are %s; after a colon, name one of: %s", wanted, matches);
    return STATUS_OK;
}
