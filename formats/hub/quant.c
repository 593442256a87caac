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

/* How well a file's name answers what the user typed, from worst to best. */
typedef enum { MATCH_NONE, MATCH_ENDING, MATCH_TYPE, MATCH_FILE_NAME, MATCH_PATH } QuantMatch;

/* In a pattern, # is a digit, and case is ignored. */
static bool starts_like(const char *text, const char *pattern) {
    for (size_t i = 0; pattern[i]; i++) {
        uint8_t character = (uint8_t)text[i];
        bool matches = pattern[i] == '#' ? isdigit(character) : tolower(character) == pattern[i];
        if (!matches)
            return false;
    }
    return true;
}

bool gguf_name_parse(const char *name, GgufName *parsed) {
    size_t length = strlen(name);
    size_t ending = strlen(PART_PATTERN);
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

/* Returns the last word of the path that looks like a type, with the "UD-" that marks a different recipe. */
static NamePart find_type(NamePart stem) {
    NamePart type = {"", 0};
    for (size_t at = 0; at < stem.length; at++) {
        if (at > 0 && isalnum((uint8_t)stem.text[at - 1]))
            continue;
        size_t end = at;
        if (starts_like(stem.text + at, "ud-"))
            end += strlen("ud-");
        if (!starts_like_type(stem.text + end))
            continue;
        while (end < stem.length && (isalnum((uint8_t)stem.text[end]) || stem.text[end] == '_'))
            end++;
        type = (NamePart){stem.text + at, end - at};
        at = end;
    }
    return type;
}

/* Draft heads, vision projectors and importance matrices are GGUF files too, but they are not models. */
static bool is_side_file(const char *name, NamePart stem) {
    static const char *const draft_head_prefixes[] = {"mtp-", "dflash-", "eagle3-", "dspark-"};
    const char *base = base_name(name);
    for (size_t i = 0; i < COUNT_OF(draft_head_prefixes); i++)
        if (starts_like(base, draft_head_prefixes[i]))
            return true;
    if (strcasestr(base, "mmproj"))
        return true;
    /* Some models are named after the importance matrix that they were made with. Those also name a type. */
    return strcasestr(base, "imatrix") && find_type(stem).length == 0;
}

/* Returns whether the file is a model or the first part of one. If so, *stem is its path without the part
 * number and the ending. */
static bool find_model_stem(const char *name, NamePart *stem) {
    GgufName parsed;
    if (!gguf_name_parse(name, &parsed) || parsed.part != 1 || parsed.part_count == 0)
        return false;
    *stem = (NamePart){name, parsed.stem_length};
    return !is_side_file(name, *stem);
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

static bool is_only_match(const char *const *names, size_t count, size_t index, const char *quant) {
    QuantMatch own = match_quant(names[index], quant);
    for (size_t i = 0; i < count; i++)
        if (i != index && match_quant(names[i], quant) >= own)
            return false;
    return true;
}

bool quant_label(const char *const *names, size_t count, size_t index, char label[PATH_MAX]) {
    NamePart stem;
    if (!find_model_stem(names[index], &stem))
        return false;
    NamePart type = find_type(stem);
    snprintf(label, PATH_MAX, "%.*s", (int)type.length, type.text);
    if (type.length == 0 || !is_only_match(names, count, index, label))
        snprintf(label, PATH_MAX, "%s", names[index]);
    return true;
}

static Status fail_no_model(const char *quant) {
    if (*quant)
        return FAIL(STATUS_NOT_FOUND,
                    "the repository has no GGUF model; leave out ':%s', or name a GGUF repository", quant);
    return FAIL(STATUS_NOT_FOUND, "the repository has no GGUF model, and no safetensors with a config.json");
}

Status quant_choose(const char *const *names, size_t count, const char *quant, const char **chosen) {
    const char *wanted = *quant ? quant : DEFAULT_QUANT;
    char types[CHOICES_BYTES] = "";
    char matches[CHOICES_BYTES] = "";
    size_t model_count = 0;
    size_t match_count = 0;
    QuantMatch best = MATCH_NONE;
    for (size_t i = 0; i < count; i++) {
        NamePart stem;
        if (!find_model_stem(names[i], &stem))
            continue;
        model_count++;
        NamePart whole = {names[i], strlen(names[i])};
        NamePart type = find_type(stem);
        add_choice(types, type.length ? type : whole);
        QuantMatch match = match_quant(names[i], wanted);
        if (match < best)
            continue;
        if (match > best) {
            match_count = 0;
            matches[0] = '\0';
        }
        best = match;
        match_count++;
        add_choice(matches, whole);
        *chosen = names[i];
    }
    if (model_count == 0)
        return fail_no_model(quant);
    if (best == MATCH_NONE && (*quant || model_count > 1))
        return FAIL(STATUS_NOT_FOUND, "there is no %s file; after a colon, name one of: %s", wanted, types);
    if (match_count > 1)
        return FAIL(STATUS_INVALID, "several files are %s; after a colon, name one of: %s", wanted, matches);
    return STATUS_OK;
}

/* Returns the number in the name of a file's type, or 0 if it names none. */
static int bits_of(const GgufName *name) {
    NamePart type = find_type((NamePart){name->whole, name->stem_length});
    size_t digits = strcspn(type.text, "0123456789");
    return digits < type.length ? (int)strtol(type.text + digits, NULL, 10) : 0;
}

const char *quant_choose_draft_head(const char *const *names, size_t count, const char *model) {
    GgufName model_name;
    if (!gguf_name_parse(model, &model_name))
        return NULL;
    const char *best = NULL;
    size_t best_folder_length = 0;
    int best_distance = 0;
    for (size_t i = 0; i < count; i++) {
        GgufName head;
        size_t folder_length = (size_t)(base_name(names[i]) - names[i]);
        if (!starts_like(base_name(names[i]), "mtp-") || !gguf_name_parse(names[i], &head) ||
            head.part_count != 1 || strncmp(names[i], model, folder_length) != 0)
            continue;
        int distance = abs(bits_of(&head) - bits_of(&model_name));
        if (!best || folder_length > best_folder_length ||
            (folder_length == best_folder_length && distance < best_distance)) {
            best = names[i];
            best_folder_length = folder_length;
            best_distance = distance;
        }
    }
    return best;
}
