/* Finds added tokens in text. Their sorted list serves as a trie: each byte narrows a range of it. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

static int compare_tokens(const void *left, const void *right) {
    const AddedToken *a = left;
    const AddedToken *b = right;
    int order = memcmp(a->text.data, b->text.data, min_u64(a->text.length, b->text.length));
    if (order)
        return order;
    if (a->text.length != b->text.length)
        return a->text.length < b->text.length ? -1 : 1;
    return a->id - b->id;
}

static bool belongs(const Spelling *spelling, bool normalised) {
    return (spelling->traits & TOKEN_ADDED) && ((spelling->traits & TOKEN_NORMALISED) != 0) == normalised;
}

Status added_build(Tokenizer *tokenizer, const Spelling *spellings, bool normalised, AddedSet *set) {
    size_t count = 0;
    for (int32_t id = 0; id < tokenizer->size; id++)
        if (belongs(&spellings[id], normalised))
            count++;
    set->sorted = calloc(count + 1, sizeof *set->sorted);
    if (!set->sorted)
        return FAIL_NO_MEMORY();

    Bytes all = {0};
    Bytes scratch = {0};
    Status status = STATUS_OK;
    for (int32_t id = 0; id < tokenizer->size && status == STATUS_OK; id++) {
        if (!belongs(&spellings[id], normalised))
            continue;
        Span text = spellings[id].text;
        if (normalised) {
            status = normalise(tokenizer, text, true, &scratch);
            text = bytes_span(&scratch);
        }
        if (status == STATUS_OK && text.length) {
            status = bytes_append(&all, text);
            set->sorted[set->count++] = (AddedToken){{NULL, text.length}, id};
            set->first_bytes[(uint8_t)text.data[0]] = true;
        }
    }
    free(scratch.data);
    set->text = all.data;
    TRY(status);
    /* The buffer may move as it grows, so pointers into it are taken only now. */
    size_t at = 0;
    for (size_t i = 0; i < set->count; i++) {
        set->sorted[i].text.data = all.data + at;
        at += set->sorted[i].text.length;
    }
    qsort(set->sorted, set->count, sizeof *set->sorted, compare_tokens);
    return STATUS_OK;
}

void added_destroy(AddedSet *set) {
    free(set->sorted);
    free(set->text);
}

/* Returns the first token in [low, high) whose byte at `depth` is at least `byte`. */
static size_t lower_bound(const AddedSet *set, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        Span text = set->sorted[middle].text;
        if (text.length > depth && (uint8_t)text.data[depth] >= byte)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

const AddedToken *added_match(const Tokenizer *tokenizer, const AddedSet *set, Span text,
                              size_t control_limit) {
    const AddedToken *longest = NULL;
    size_t low = 0;
    size_t high = set->count;
    for (size_t depth = 0; depth < text.length; depth++) {
        int byte = (uint8_t)text.data[depth];
        low = lower_bound(set, low, high, depth, byte);
        high = lower_bound(set, low, high, depth, byte + 1);
        if (low == high)
            break;
        const AddedToken *token = &set->sorted[low];
        if (token->text.length == depth + 1 &&
            (depth < control_limit || !(tokenizer->traits[token->id] & TOKEN_CONTROL)))
            longest = token;
    }
    return longest;
}

int32_t tokenizer_match_added(const Tokenizer *tokenizer, const char *text, size_t length, size_t *matched) {
    Span span = {text, length};
    const AddedToken *token = added_match(tokenizer, &tokenizer->added, span, SIZE_MAX);
    const AddedToken *other = added_match(tokenizer, &tokenizer->added_normalised, span, SIZE_MAX);
    if (other && (!token || other->text.length > token->text.length))
        token = other;
    *matched = token ? token->text.length : 0;
    return token ? token->id : NO_TOKEN;
}

int32_t tokenizer_find_added(const Tokenizer *tokenizer, const char *text) {
    size_t length = strlen(text);
    size_t matched;
    int32_t id = tokenizer_match_added(tokenizer, text, length, &matched);
    return matched == length ? id : NO_TOKEN;
}
