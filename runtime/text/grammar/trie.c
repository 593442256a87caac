#include "runtime/text/grammar/trie.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/dialect/dialect.h"

/* TrieNode.skip has 24 bits. */
enum { MAX_NODES = (1 << 24) - 1 };

size_t trie_spell(const Tokenizer *tokenizer, int32_t token, char *spelling) {
    size_t length;
    const char *bytes = tokenizer_bytes(tokenizer, token, &length);
    bool control = tokenizer_is_control(tokenizer, token);
    if (memchr(bytes, CONTROL_OPEN, length) || memchr(bytes, CONTROL_CLOSE, length))
        return 0;
    if (!control) {
        memcpy(spelling, bytes, length);
        return length;
    }
    spelling[0] = CONTROL_OPEN;
    memcpy(spelling + 1, bytes, length);
    spelling[length + 1] = CONTROL_CLOSE;
    return length + 2;
}

/* Orders tokens by their bytes. Control tokens come last, because CONTROL_OPEN is the highest byte. */
static int compare_tokens(const void *left, const void *right, void *tokenizer) {
    int32_t a = *(const int32_t *)left;
    int32_t b = *(const int32_t *)right;
    size_t a_length;
    size_t b_length;
    const char *a_bytes = tokenizer_bytes(tokenizer, a, &a_length);
    const char *b_bytes = tokenizer_bytes(tokenizer, b, &b_length);
    bool a_is_control = tokenizer_is_control(tokenizer, a);
    if (a_is_control != tokenizer_is_control(tokenizer, b))
        return a_is_control ? 1 : -1;
    int order = memcmp(a_bytes, b_bytes, min_u64(a_length, b_length));
    if (order != 0 || a_length == b_length)
        return order;
    return a_length < b_length ? -1 : 1;
}

/* Returns the number of nodes, and fills them in unless `nodes` is NULL. `path` holds the bytes of the
 * previous token, and `open` the nodes along it, whose `skip` is not known yet. */
static size_t lay_out(const Tokenizer *tokenizer, const int32_t *sorted, uint32_t size, TrieNode *nodes) {
    char path[TRIE_MAX_DEPTH];
    char spelling[TOKEN_MAX_BYTES + 2];
    size_t open[TRIE_MAX_DEPTH];
    size_t depth = 0;
    size_t count = 0;
    for (uint32_t i = 0; i < size; i++) {
        size_t length = trie_spell(tokenizer, sorted[i], spelling);
        size_t shared = 0;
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
                nodes[count] = (TrieNode){.byte = (uint8_t)path[depth],
                                          .token = depth + 1 == length ? (uint32_t)sorted[i] : size,
                                          .depth = depth};
        }
    }
    for (; nodes && depth > 0; depth--)
        nodes[open[depth - 1]].skip = count;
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
    *trie = (Trie){.count = (uint32_t)count, .vocab_size = size};
    if (count <= MAX_NODES)
        trie->nodes = malloc((count + 1) * sizeof(TrieNode));
    if (trie->nodes)
        lay_out(tokenizer, sorted, size, trie->nodes);
    free(sorted);
    return trie->nodes ? STATUS_OK : FAIL_NO_MEMORY();
}

void trie_release(Trie *trie) {
    free(trie->nodes);
}
