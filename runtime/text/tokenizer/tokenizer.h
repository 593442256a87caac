/* Text to token ids and back, as the model's own tokenizer does it. A loaded tokenizer is a few flat
 * arrays that never change, so any number of threads may use one at once. */
#ifndef RUNTIME_TEXT_TOKENIZER_TOKENIZER_H
#define RUNTIME_TEXT_TOKENIZER_TOKENIZER_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "io/base/bytes.h"
#include "io/folder.h"

typedef struct Tokenizer Tokenizer;

enum { NO_TOKEN = -1, TOKEN_MAX_BYTES = 1024 };

/* STATUS_NOT_FOUND if the model has no vocabulary. No reference to `metadata` is kept. Messages name
 * the key; the caller adds the file. */
Status tokenizer_from_gguf(const json_t *metadata, Tokenizer **tokenizer);
/* Reads tokenizer.json or tiktoken.model, and the config files beside it. Returns STATUS_NOT_FOUND if there
 * is neither. */
Status tokenizer_from_folder(Folder *folder, Tokenizer **tokenizer);
void tokenizer_destroy(Tokenizer *tokenizer);

/* Returns the number of ids. A model may have more rows than this. */
int32_t tokenizer_size(const Tokenizer *tokenizer);
/* These two return NO_TOKEN if the model names no such token. */
int32_t tokenizer_bos(const Tokenizer *tokenizer);
int32_t tokenizer_eos(const Tokenizer *tokenizer);
/* Returns whether the token ends a text or a turn. */
bool tokenizer_is_end(const Tokenizer *tokenizer, int32_t id);
bool tokenizer_is_control(const Tokenizer *tokenizer, int32_t id);
/* Returns what the token stands for in text: not NUL-terminated, perhaps part of a character, and empty for
 * an id outside the vocabulary. */
const char *tokenizer_bytes(const Tokenizer *tokenizer, int32_t id, size_t *length);
/* Returns the control or user-defined token spelled `text`, or NO_TOKEN. */
int32_t tokenizer_find_added(const Tokenizer *tokenizer, const char *text);
/* Returns the longest control or user-defined token that `text` starts with, or NO_TOKEN. *matched is its
 * length. */
int32_t tokenizer_match_added(const Tokenizer *tokenizer, const char *text, size_t length, size_t *matched);

enum {
    ENCODE_ADD_ENDS = 1,      /* add BOS and EOS where the model asks for them */
    ENCODE_PARSE_CONTROL = 2, /* the spelling of a control token becomes that token */
};

/* The caller frees *ids, which is not NULL on success. Bytes that are not UTF-8 are encoded as bytes. */
Status tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length, unsigned flags,
                        int32_t **ids, size_t *count);
/* Encodes as tokenizer_encode does, but forms no control token from a byte whose entry in `literal` is
 * nonzero. */
Status tokenizer_encode_marked(const Tokenizer *tokenizer, const char *text, const uint8_t *literal,
                               size_t length, unsigned flags, int32_t **ids, size_t *count);

enum { MAX_FRAGMENT_BYTES = 256 };

/* Encodes at most MAX_FRAGMENT_BYTES from the middle of a text, without allocating. It forms no control
 * token, and neither normalises nor pre-tokenizes, so now and then it divides a text in another way than
 * tokenizer_encode does. `ids` needs room for one id for each byte. Returns false if it stopped early, at a
 * character that has no token. */
bool tokenizer_encode_fragment(const Tokenizer *tokenizer, Span text, int32_t *ids, size_t *count);

enum {
    DECODE_SHOW_CONTROL = 1, /* spell control tokens out */
    DECODE_TEXT_START = 2,   /* the ids begin a text: drop the space that encoding puts before one */
};

/* Turns a stream of ids into whole UTF-8 characters. It owns no memory; the fields are private. */
typedef struct {
    const Tokenizer *tokenizer;
    unsigned flags;
    uint8_t held[4], held_count; /* the beginning of a character */
    char text[3 * TOKEN_MAX_BYTES + 8];
} Detokenizer;

void detokenizer_start(Detokenizer *stream, const Tokenizer *tokenizer, unsigned flags);
/* Returns the text that this token completes, often empty, with U+FFFD for invalid bytes. It is
 * NUL-terminated and lasts until the next call. `length` may be NULL. */
const char *detokenizer_push(Detokenizer *stream, int32_t id, size_t *length);
/* Ends the stream: U+FFFD if it stopped inside a character, else nothing. */
const char *detokenizer_flush(Detokenizer *stream, size_t *length);

#endif
