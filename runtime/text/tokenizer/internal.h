/* The parts of a tokenizer. Encoding passes text down through them:
 *   added tokens -> normalisers -> normalised added tokens -> splitters -> BPE
 * Each loader describes its format's tokenizer in these terms. */
#ifndef RUNTIME_TEXT_TOKENIZER_INTERNAL_H
#define RUNTIME_TEXT_TOKENIZER_INTERNAL_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "io/base/bytes.h"
#include "runtime/text/tokenizer/tokenizer.h"

#define SPACE_MARK "\xE2\x96\x81" /* U+2581, SentencePiece's spelling of a space */

enum { MAX_TOKENS = 1 << 22, MAX_STEPS = 12, MAX_AFFIX = 4 };

/* The tokenizer */

enum {
    TOKEN_MERGEABLE = 1, /* BPE can produce it */
    TOKEN_BYTE = 2,      /* <0x41>: stands in for a byte of a character that has no token */
    TOKEN_CONTROL = 4,
    TOKEN_END = 8,
    /* Added tokens are found in the text before BPE runs. */
    TOKEN_ADDED = 16,
    TOKEN_NORMALISED = 32,
    TOKEN_WHOLE_WORD = 64,
    TOKEN_STRIP_LEFT = 128,
    TOKEN_STRIP_RIGHT = 256,
};

/* How a file spells the bytes of its tokens. */
typedef enum {
    ALPHABET_BYTES,        /* BPE over bytes, spelled as they are */
    ALPHABET_MAPPED_BYTES, /* BPE over bytes, each spelled as a printable character, as in GPT-2 */
    ALPHABET_TEXT,         /* BPE over characters */
    ALPHABET_MARKED_TEXT,  /* the same, with SPACE_MARK for a space */
} Alphabet;

/* An open-addressing table of indices into some array; -1 is a free slot. */
typedef struct {
    int32_t *slots;
    uint32_t size;
} Index;

typedef struct {
    int32_t left, right, merged;
} Merge;

typedef struct {
    Span text;
    int32_t id;
} AddedToken;

typedef struct {
    AddedToken *sorted;
    size_t count;
    char *text;
    bool first_bytes[256];
} AddedSet;

typedef struct {
    enum { NORMALISE_UNICODE, NORMALISE_PREPEND, NORMALISE_REPLACE } kind;
    int form; /* utf8proc's options */
    char from[16], to[16];
} Normaliser;

/* What becomes of the text that a pattern matches. */
typedef enum { SPLIT_ISOLATE, SPLIT_REMOVE, SPLIT_JOIN_PREVIOUS, SPLIT_JOIN_NEXT, SPLIT_JOIN_RUNS } SplitRule;

typedef struct {
    pcre2_code *pattern; /* NULL: the step only respells spaces and puts one in front */
    SplitRule rule;
    bool invert;
    const char *space;
    enum { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } prefix;
} Splitter;

/* The tokens, such as BOS, that go before or after a text. */
typedef struct {
    int32_t ids[MAX_AFFIX];
    size_t count;
} Affix;

struct Tokenizer {
    Alphabet alphabet;
    int32_t size;
    Bytes text;        /* every token's bytes, in order */
    uint32_t *offsets; /* [size + 1] into text */
    uint16_t *traits;  /* [size] TOKEN_ flags */
    Index by_text;     /* the mergeable tokens */
    int32_t byte_ids[256];

    /* Either a list of pairs ranks the merges, or the token that a merge gives does. */
    Merge *merges;
    uint32_t merge_count;
    Index by_pair;
    uint32_t *ranks;  /* [size] */
    bool whole_words; /* a word that is a token skips the merges */
    bool fuse_unknown;

    AddedSet added, added_normalised;
    Normaliser normalisers[MAX_STEPS];
    Splitter splitters[MAX_STEPS];
    size_t normaliser_count, splitter_count;
    bool prefixes_space;

    int32_t bos, eos, unknown;
    Affix before, after; /* what ENCODE_ADD_ENDS adds */
};

static inline bool tokenizer_reads_bytes(const Tokenizer *tokenizer) {
    return tokenizer->alphabet == ALPHABET_BYTES || tokenizer->alphabet == ALPHABET_MAPPED_BYTES;
}

/* vocabulary.c */

/* A token as its file spells it. */
typedef struct {
    Span text;
    uint16_t traits;
} Spelling;

Status index_create(Index *index, size_t entries);

static inline uint32_t index_first(const Index *index, uint64_t hash) {
    return (uint32_t)(((hash >> 32) * index->size) >> 32);
}

static inline uint32_t index_next(const Index *index, uint32_t slot) {
    return slot + 1 == index->size ? 0 : slot + 1;
}

/* Creates an empty tokenizer for a loader to fill. */
Status tokenizer_create(Tokenizer **tokenizer);
/* Stores and indexes the tokens, and keeps no pointer to `spellings`. The tokenizer's alphabet and
 * normalisers must be set first. */
Status vocabulary_build(Tokenizer *tokenizer, Spelling *spellings, size_t count);
/* Converts a token's spelling to the bytes that it stands for, at most text.length of them. Returns false if
 * the spelling is not in the alphabet. */
bool alphabet_decode(Alphabet alphabet, Span text, char *bytes, size_t *length);
int32_t vocabulary_find(const Tokenizer *tokenizer, Span bytes);
/* Returns whether this is a well-known spelling of the end of a turn. */
bool ends_turns(Span text);
/* Marks a token as one that ends a turn. Anything but an id in the vocabulary is ignored. */
void vocabulary_mark_end(Tokenizer *tokenizer, const json_t *id);
/* Marks the remaining end tokens, and frees what only loading needed. */
void vocabulary_finish(Tokenizer *tokenizer);

/* added.c */

Status added_build(Tokenizer *tokenizer, const Spelling *spellings, bool normalised, AddedSet *set);
void added_destroy(AddedSet *set);
/* Returns the longest added token that `text` starts with, or NULL. A control token matches only if it has at
 * most `control_limit` bytes. */
const AddedToken *added_match(const Tokenizer *tokenizer, const AddedSet *set, Span text,
                              size_t control_limit);

/* Encoding */

/* The state of one call to tokenizer_encode. */
typedef struct {
    const Tokenizer *tokenizer;
    Bytes ids; /* int32_t */
    Bytes word, symbols, queue;
    Bytes normalised, respelled[MAX_STEPS];
    pcre2_match_data *match;
    pcre2_match_context *match_context;
    pcre2_jit_stack *jit_stack;
} Encoder;

static inline Status encoder_emit(Encoder *encoder, int32_t id) {
    return bytes_append(&encoder->ids, (Span){(const char *)&id, sizeof id});
}

/* bpe.c */

/* Indexes the merges. `list` holds "left right" strings or [left, right] pairs, the best first. */
Status merges_build(Tokenizer *tokenizer, const json_t *list);
Status bpe_encode(Encoder *encoder, Span text);
/* Does the work of tokenizer_encode_fragment for a text without added tokens, and adds to *count. */
bool bpe_encode_fragment(const Tokenizer *tokenizer, Span text, int32_t *ids, size_t *count);

/* normalise.c */

Status normaliser_add(Tokenizer *tokenizer, Normaliser normaliser);
/* Adds a Unicode normalisation, whose `name` is NFC, NFD, NFKC or NFKD. */
Status normaliser_add_unicode(Tokenizer *tokenizer, const char *name);
/* Replaces the contents of `out`. `text` must be UTF-8. */
Status normalise(const Tokenizer *tokenizer, Span text, bool starts_segment, Bytes *out);

/* pattern.c */

/* Compiles a pattern in the syntax of Hugging Face's tokenizers (Oniguruma) and tiktoken. */
Status pattern_compile(Span source, bool literal, pcre2_code **pattern);
/* Finds the first match from `from` on. Both ends are text.length + 1 if there is none. `text` must be
 * UTF-8. */
Status pattern_find(Encoder *encoder, const pcre2_code *pattern, Span text, size_t from, size_t *start,
                    size_t *end);

/* split.c */

/* Takes over the splitter's pattern, on failure too. */
Status splitter_add(Tokenizer *tokenizer, Splitter splitter);
Status splitter_add_pattern(Tokenizer *tokenizer, const char *source, SplitRule rule);
/* Runs the splitters from `step` on, and BPE on each word. `first` says whether the text begins the input. */
Status split_and_encode(Encoder *encoder, size_t step, Span text, bool first);

/* presets.c */

extern const char GPT2_PATTERN[];
/* Sets up the pipeline that GGUF calls `name`, and says whether such models usually want BOS. */
Status preset_apply(Tokenizer *tokenizer, const char *name, bool *wants_bos);

/* from_json.c and from_tiktoken.c */

Status tokenizer_parse_json(const File *file, json_t **root);
/* Fills the tokenizer from tokenizer.json. *templated says whether the file's post-processor names the tokens
 * that go around a text. */
Status tokenizer_read_json(Tokenizer *tokenizer, const json_t *root, bool *templated);
/* `config` is tokenizer_config.json, or NULL. */
Status tokenizer_read_tiktoken(Tokenizer *tokenizer, const File *file, const json_t *config);
/* Describes an entry of added_tokens or added_tokens_decoder. `spelling` may hold the vocabulary's entry. */
Status added_token_read(const json_t *entry, Spelling *spelling);

#endif
