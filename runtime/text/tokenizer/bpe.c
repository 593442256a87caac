/* Byte-pair encoding of one word: a linked list of symbols, and a heap of the merges that are possible. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

enum { NO_SYMBOL = -1 };

typedef struct {
    int32_t id; /* NO_TOKEN for a character that has none */
    int32_t previous, next;
    uint32_t start, end; /* equal once merged into its left neighbour */
} Symbol;

typedef struct {
    uint64_t order; /* the rank, then the left symbol */
    uint32_t end;   /* where the right symbol ended; if that has changed, the candidate is stale */
    int32_t merged;
} MergeCandidate;

typedef struct {
    const Tokenizer *tokenizer;
    Span text;
    Symbol *symbols;
    MergeCandidate *heap;
    size_t symbol_count, heap_count;
} Word;

/* Returns the slot of the hash table that holds the rank of this pair's merge. It holds -1 if there is
 * none. */
static int32_t *find_pair(const Tokenizer *tokenizer, int32_t left, int32_t right) {
    const Index *index = &tokenizer->by_pair;
    uint64_t hash = ((uint64_t)(uint32_t)left << 24 ^ (uint32_t)right) * 0x9E3779B97F4A7C15u;
    for (uint32_t slot = index_first(index, hash);; slot = index_next(index, slot)) {
        int32_t rank = index->slots[slot];
        if (rank < 0 || (tokenizer->merges[rank].left == left && tokenizer->merges[rank].right == right))
            return &index->slots[slot];
    }
}

static bool read_pair(const json_t *entry, Span *left, Span *right) {
    if (json_array_size(entry) == 2) {
        *left = span_of_json(json_array_get(entry, 0));
        *right = span_of_json(json_array_get(entry, 1));
        return json_is_string(json_array_get(entry, 0)) && json_is_string(json_array_get(entry, 1));
    }
    Span text = span_of_json(entry);
    const char *space = text.length > 2 ? memchr(text.data + 1, ' ', text.length - 1) : NULL;
    if (!space)
        return false;
    *left = span_slice(text, 0, (size_t)(space - text.data));
    *right = span_slice(text, left->length + 1, text.length);
    return true;
}

/* A merge of or into a token that BPE may not produce, such as a control token, is left out. */
static void add_merge(Tokenizer *tokenizer, Span left, Span right) {
    char bytes[3 * TOKEN_MAX_BYTES];
    size_t left_length;
    size_t right_length;
    if (left.length + right.length > sizeof bytes ||
        !alphabet_decode(tokenizer->alphabet, left, bytes, &left_length) ||
        !alphabet_decode(tokenizer->alphabet, right, bytes + left_length, &right_length))
        return;
    Merge merge = {.left = vocabulary_find(tokenizer, (Span){bytes, left_length}),
                   .right = vocabulary_find(tokenizer, (Span){bytes + left_length, right_length}),
                   .merged = vocabulary_find(tokenizer, (Span){bytes, left_length + right_length})};
    if (merge.left == NO_TOKEN || merge.right == NO_TOKEN || merge.merged == NO_TOKEN)
        return;
    tokenizer->merges[tokenizer->merge_count] = merge;
    *find_pair(tokenizer, merge.left, merge.right) = (int32_t)tokenizer->merge_count++;
}

Status merges_build(Tokenizer *tokenizer, const json_t *list) {
    size_t count = json_array_size(list);
    if (!json_is_array(list) || count > (size_t)4 * MAX_TOKENS)
        return FAIL(STATUS_DAMAGED, "the tokenizer's list of merges is missing or too long");
    tokenizer->merges = calloc(count + 1, sizeof *tokenizer->merges);
    if (!tokenizer->merges)
        return FAIL_NO_MEMORY();
    TRY(index_create(&tokenizer->by_pair, count));
    for (size_t i = 0; i < count; i++) {
        Span left;
        Span right;
        if (!read_pair(json_array_get(list, i), &left, &right))
            return FAIL(STATUS_DAMAGED, "the tokenizer's merge %zu is not a pair of tokens", i);
        add_merge(tokenizer, left, right);
    }
    return STATUS_OK;
}

static void heap_push(Word *word, MergeCandidate candidate) {
    size_t at = word->heap_count++;
    for (; at && word->heap[(at - 1) / 2].order > candidate.order; at = (at - 1) / 2)
        word->heap[at] = word->heap[(at - 1) / 2];
    word->heap[at] = candidate;
}

static MergeCandidate heap_pop(Word *word) {
    word->heap_count--;
    MergeCandidate *heap = word->heap;
    MergeCandidate best = heap[0];
    MergeCandidate last = heap[word->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < word->heap_count; at = child, child = 2 * at + 1) {
        if (child + 1 < word->heap_count && heap[child + 1].order < heap[child].order)
            child++;
        if (last.order <= heap[child].order)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

/* Queues the merge of a symbol with the next, if there is one. */
static void propose(Word *word, int32_t at) {
    if (at == NO_SYMBOL || word->symbols[at].next == NO_SYMBOL)
        return;
    const Tokenizer *tokenizer = word->tokenizer;
    const Symbol *left = &word->symbols[at];
    const Symbol *right = &word->symbols[left->next];
    int32_t merged;
    uint64_t rank;
    if (tokenizer->ranks) {
        merged = vocabulary_find(tokenizer, span_slice(word->text, left->start, right->end));
        if (merged == NO_TOKEN)
            return;
        rank = tokenizer->ranks[merged];
    } else {
        int32_t found = *find_pair(tokenizer, left->id, right->id);
        if (found < 0)
            return;
        merged = tokenizer->merges[found].merged;
        rank = (uint64_t)found;
    }
    heap_push(word,
              (MergeCandidate){.order = rank << 32 | (uint32_t)at, .end = right->end, .merged = merged});
}

static void make_symbols(Word *word) {
    const Tokenizer *tokenizer = word->tokenizer;
    int32_t count = 0;
    for (size_t at = 0, step; at < word->text.length; at += step) {
        int32_t id = tokenizer->byte_ids[(uint8_t)word->text.data[at]];
        int32_t code;
        step = 1;
        if (!tokenizer_reads_bytes(tokenizer)) {
            step = max_u64(utf8_first(span_slice(word->text, at, word->text.length), &code), 1);
            id = vocabulary_find(tokenizer, span_slice(word->text, at, at + step));
        } else if (id == NO_TOKEN && tokenizer->unknown == NO_TOKEN) {
            continue; /* as Hugging Face does: SmolLM's vocabulary lacks some control bytes */
        }
        word->symbols[count] = (Symbol){.id = id,
                                        .previous = count - 1,
                                        .next = count + 1,
                                        .start = (uint32_t)at,
                                        .end = (uint32_t)(at + step)};
        count++;
    }
    if (count)
        word->symbols[count - 1].next = NO_SYMBOL;
    word->symbol_count = (size_t)count;
}

static void merge_symbols(Word *word) {
    for (size_t at = 0; at < word->symbol_count; at++)
        propose(word, (int32_t)at);
    while (word->heap_count) {
        MergeCandidate best = heap_pop(word);
        int32_t at = (int32_t)(uint32_t)best.order;
        Symbol *left = &word->symbols[at];
        if (left->start == left->end || left->next == NO_SYMBOL || word->symbols[left->next].end != best.end)
            continue;
        Symbol *right = &word->symbols[left->next];
        *left = (Symbol){.id = best.merged,
                         .previous = left->previous,
                         .next = right->next,
                         .start = left->start,
                         .end = right->end};
        right->start = right->end;
        if (left->next != NO_SYMBOL)
            word->symbols[left->next].previous = at;
        propose(word, left->previous);
        propose(word, at);
    }
}

static bool has_byte_tokens(const Tokenizer *tokenizer, Span text) {
    for (size_t i = 0; i < text.length; i++)
        if (tokenizer->byte_ids[(uint8_t)text.data[i]] == NO_TOKEN)
            return false;
    return true;
}

static Status emit_symbols(Encoder *encoder, const Word *word) {
    const Tokenizer *tokenizer = word->tokenizer;
    bool after_unknown = false;
    for (int32_t at = word->symbol_count ? 0 : NO_SYMBOL; at != NO_SYMBOL; at = word->symbols[at].next) {
        const Symbol *symbol = &word->symbols[at];
        Span text = span_slice(word->text, symbol->start, symbol->end);
        bool unknown = symbol->id == NO_TOKEN && !has_byte_tokens(tokenizer, text);
        if (symbol->id != NO_TOKEN)
            TRY(encoder_emit(encoder, symbol->id));
        else if (!unknown)
            for (size_t i = 0; i < text.length; i++)
                TRY(encoder_emit(encoder, tokenizer->byte_ids[(uint8_t)text.data[i]]));
        else if (tokenizer->unknown != NO_TOKEN && !(after_unknown && tokenizer->fuse_unknown))
            TRY(encoder_emit(encoder, tokenizer->unknown));
        after_unknown = unknown;
    }
    return STATUS_OK;
}

Status bpe_encode(Encoder *encoder, Span text) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (tokenizer->alphabet == ALPHABET_MARKED_TEXT) { /* tokens are stored with real spaces */
        encoder->word.length = 0;
        TRY(bytes_append_replacing(&encoder->word, text, span_of(SPACE_MARK), span_of(" ")));
        text = bytes_span(&encoder->word);
    }
    int32_t whole = tokenizer->whole_words ? vocabulary_find(tokenizer, text) : NO_TOKEN;
    if (whole != NO_TOKEN)
        return encoder_emit(encoder, whole);
    if (text.length > INT32_MAX)
        return FAIL(STATUS_INVALID, "a word of %zu bytes is too long to tokenize", text.length);

    /* The heap starts with fewer entries than there are symbols, and each merge adds at most one. */
    TRY(bytes_reserve(&encoder->symbols, text.length * sizeof(Symbol)));
    TRY(bytes_reserve(&encoder->queue, 2 * text.length * sizeof(MergeCandidate)));
    Word word = {.tokenizer = tokenizer,
                 .text = text,
                 .symbols = (Symbol *)encoder->symbols.data,
                 .heap = (MergeCandidate *)encoder->queue.data};
    make_symbols(&word);
    merge_symbols(&word);
    return emit_symbols(encoder, &word);
}

bool bpe_encode_fragment(const Tokenizer *tokenizer, Span text, int32_t *ids, size_t *count) {
    Symbol symbols[MAX_FRAGMENT_BYTES];
    MergeCandidate heap[2 * MAX_FRAGMENT_BYTES];
    Word word = {.tokenizer = tokenizer, .text = text, .symbols = symbols, .heap = heap};
    make_symbols(&word);
    merge_symbols(&word);
    size_t done = 0;
    for (int32_t at = word.symbol_count ? 0 : NO_SYMBOL; at != NO_SYMBOL; at = symbols[at].next) {
        if (symbols[at].id == NO_TOKEN || symbols[at].start != done)
            return false;
        ids[(*count)++] = symbols[at].id;
        done = symbols[at].end;
    }
    return done == text.length;
}
