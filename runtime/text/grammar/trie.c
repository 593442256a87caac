#include "runtime/text/grammar/trie.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/dialect/dialect.h"

enum { MAX_NODES = (1 << 24) - 1 };

size_t trie_spell(const Tokenizer *tokenizer, int32_t token, char *spelling) {
    size_t length;
    const char *bytes = tokenizer_bytes(tokenizer, token, &length);
    bool control = tokenizer_is_control(tokenizer, token);
    if (memchr(bytes, CONTROL_OPEN, length) || memchr(bytes, CONTROL_CLOSE, length))
        return 0;
    memcpy(spelling + control, bytes, length);
    if (control) {
        spelling[0] = CONTROL_OPEN;
        spelling[length + 1] = CONTROL_CLOSE;
    }
    return control ? length + 2 : length;
}

/* Control tokens come last, as their first byte is the highest. */
static int compare_tokens(const void *left, const void *right, void *tokenizer) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    size_t a_length, b_length;
    const char *a_bytes = tokenizer_bytes(tokenizer, a, &a_length),
               *b_bytes = tokenizer_bytes(tokenizer, b, &b_length);
    int order = tokenizer_is_control(tokenizer, a) - tokenizer_is_control(tokenizer, b);
    order = order ? order : memcmp(a_bytes, b_bytes, min_u64(a_length, b_length));
    return order ? order : (a_length > b_length) - (a_length < b_length);
}

/* Returns the number of nodes, and fills them unless `nodes` is NULL. */
static size_t lay_out(const Tokenizer *tokenizer, const int32_t *sorted, uint32_t size, TrieNode *nodes) {
    char path[TRIE_MAX_DEPTH], spelling[TOKEN_MAX_BYTES + 2];
    size_t open[TRIE_MAX_DEPTH], depth = 0, count = 0;
    for (uint32_t i = 0; i < size; i++) {
        size_t length = trie_spell(tokenizer, sorted[i], spelling), shared = 0;
        if (length == 0 || length > TRIE_MAX_DEPTH)
            continue;
        while (shared < min_u64(depth, length - 1) && path[shared] == spelling[shared])
            shared++;
        for (; depth > shared; depth--)
            if (nodes)
                nodes[open[depth - 1]].skip = count;
        for (; depth < length; depth++, count++) {
            path[depth] = spelling[depth];
            open[depth] = count;
            if (nodes)
                nodes[count] = (TrieNode){(uint8_t)path[depth],
                                          depth + 1 == length ? (uint32_t)sorted[i] : size, depth, 0};
        }
    }
    while (nodes && depth > 0)
        nodes[open[--depth]].skip = count;
    return count;
}

Status trie_build(const Tokenizer *tokenizer, Trie *trie) {
    uint32_t size = (uint32_t)tokenizer_size(tokenizer);
    int32_t *sorted = malloc((size + 1) * sizeof *sorted);
    if (!sorted)
        return FAIL_NO_MEMORY();
    for (uint32_t i = 0; i < size; i++)
        sorted[i] = (int32_t)i;
    qsort_r(sorted, size, sizeof *sorted, compare_tokens, (void *)tokenizer);
    size_t count = lay_out(tokenizer, sorted, size, NULL);
    *trie = (Trie){count <= MAX_NODES ? malloc((count + 1) * sizeof(TrieNode)) : NULL, (uint32_t)count, size};
    if (trie->nodes)
        lay_out(tokenizer, sorted, size, trie->nodes);
    free(sorted);
    return trie->nodes ? STATUS_OK : FAIL_NO_MEMORY();
}

void trie_release(Trie *trie) {
    free(trie->nodes);
}
