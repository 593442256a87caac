/* The tokens: their bytes, their traits, and the table that finds one by its bytes. */
#include <ctype.h>
#include <stdlib.h>
#include <xxhash.h>

#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

/* These tokens end a turn even if the model's files do not say so, as they often name only one such token. */
static const char *const TURN_ENDERS[] = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|tool_response>",
    "<|END_OF_TURN_TOKEN|>",
    "<｜end▁of▁sentence｜>",
    "<|EOT|>",
    "[e~[",
    "[EOS]",
    "[EOT]",
    "<|end_of_msg|>",
    "<|content_model_end_sampling|>",
};

Status index_create(Index *index, size_t entries) {
    index->size = (uint32_t)(entries + entries / 2 + 1);
    index->slots = malloc(index->size * sizeof *index->slots);
    if (!index->slots)
        return FAIL_NO_MEMORY();
    memset(index->slots, 0xFF, index->size * sizeof *index->slots);
    return STATUS_OK;
}

Status tokenizer_create(Tokenizer **tokenizer) {
    Tokenizer *created = calloc(1, sizeof *created);
    *tokenizer = created;
    if (!created)
        return FAIL_NO_MEMORY();
    created->bos = created->eos = created->unknown = NO_TOKEN;
    memset(created->byte_ids, 0xFF, sizeof created->byte_ids);
    return STATUS_OK;
}

void tokenizer_destroy(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    for (size_t i = 0; i < tokenizer->splitter_count; i++)
        pcre2_code_free(tokenizer->splitters[i].pattern);
    added_destroy(&tokenizer->added);
    added_destroy(&tokenizer->added_normalised);
    free(tokenizer->text.data);
    free(tokenizer->offsets);
    free(tokenizer->traits);
    free(tokenizer->by_text.slots);
    free(tokenizer->merges);
    free(tokenizer->by_pair.slots);
    free(tokenizer->ranks);
    free(tokenizer);
}

/* Returns the byte that a character stands for in GPT-2's alphabet, or -1. A printable Latin-1 byte is
 * spelled as itself. The other 68 (0 to 0x20, 0x7F to 0xA0, and 0xAD) are spelled in order from U+0100 on. */
static int mapped_byte(int32_t code) {
    if (code < 0x100)
        return (code > 0x20 && code < 0x7F) || (code > 0xA0 && code != 0xAD) ? code : -1;
    int rank = code - 0x100;
    if (rank <= 0x20)
        return rank;
    if (rank < 67)
        return rank - 0x21 + 0x7F;
    return rank == 67 ? 0xAD : -1;
}

bool alphabet_decode(Alphabet alphabet, Span text, char *bytes, size_t *length) {
    size_t count = 0;
    for (size_t at = 0, step; at < text.length; at += step) {
        Span rest = span_slice(text, at, text.length);
        int byte = (uint8_t)rest.data[0];
        step = 1;
        if (alphabet == ALPHABET_MAPPED_BYTES) {
            int32_t code;
            step = utf8_first(rest, &code);
            byte = step ? mapped_byte(code) : -1;
            if (byte < 0)
                return false;
        } else if (alphabet == ALPHABET_MARKED_TEXT && span_starts(rest, span_of(SPACE_MARK))) {
            byte = ' ';
            step = strlen(SPACE_MARK);
        } else if (alphabet == ALPHABET_MARKED_TEXT && byte == ' ') {
            return false;
        }
        bytes[count++] = (char)byte;
    }
    *length = count;
    return true;
}

static Span token_span(const Tokenizer *tokenizer, int32_t id) {
    return span_slice(bytes_span(&tokenizer->text), tokenizer->offsets[id], tokenizer->offsets[id + 1]);
}

static int32_t *find_slot(const Tokenizer *tokenizer, Span bytes) {
    const Index *index = &tokenizer->by_text;
    uint32_t slot = index_first(index, XXH3_64bits(bytes.data, bytes.length));
    while (index->slots[slot] != NO_TOKEN && !span_equal(token_span(tokenizer, index->slots[slot]), bytes))
        slot = index_next(index, slot);
    return &index->slots[slot];
}

int32_t vocabulary_find(const Tokenizer *tokenizer, Span bytes) {
    return bytes.length > TOKEN_MAX_BYTES ? NO_TOKEN : *find_slot(tokenizer, bytes);
}

static bool parse_byte_token(Span text, char *byte) {
    if (text.length != 6 || !span_starts(text, span_of("<0x")) || text.data[5] != '>' ||
        !isxdigit((uint8_t)text.data[3]) || !isxdigit((uint8_t)text.data[4]))
        return false;
    *byte = (char)strtol(text.data + 3, NULL, 16);
    return true;
}

static Status append_token(Tokenizer *tokenizer, int32_t id, Spelling spelling) {
    TRY(bytes_reserve(&tokenizer->text, spelling.text.length));
    char *bytes = tokenizer->text.data + tokenizer->text.length;
    size_t length = spelling.text.length;
    uint16_t traits = spelling.traits;
    bool encoded = (traits & TOKEN_MERGEABLE) || tokenizer->alphabet == ALPHABET_MARKED_TEXT;
    if ((traits & TOKEN_BYTE) && parse_byte_token(spelling.text, bytes)) {
        tokenizer->byte_ids[(uint8_t)bytes[0]] = id;
        traits &= ~TOKEN_MERGEABLE;
        length = 1;
    } else if (length && ((traits & TOKEN_CONTROL) || !encoded ||
                          !alphabet_decode(tokenizer->alphabet, spelling.text, bytes, &length))) {
        memcpy(bytes, spelling.text.data, length);
        traits &= ~TOKEN_MERGEABLE;
    }
    if (length > TOKEN_MAX_BYTES)
        return FAIL(STATUS_UNSUPPORTED, "token %d has %zu bytes; at most %d are supported", id, length,
                    TOKEN_MAX_BYTES);
    tokenizer->text.length += length;
    tokenizer->offsets[id + 1] = (uint32_t)tokenizer->text.length;
    tokenizer->traits[id] = traits;
    return STATUS_OK;
}

static Status index_tokens(Tokenizer *tokenizer) {
    size_t mergeable = 0;
    for (int32_t id = 0; id < tokenizer->size; id++)
        if (tokenizer->traits[id] & TOKEN_MERGEABLE)
            mergeable++;
    TRY(index_create(&tokenizer->by_text, mergeable));
    for (int32_t id = 0; id < tokenizer->size; id++) {
        if (!(tokenizer->traits[id] & TOKEN_MERGEABLE))
            continue;
        Span bytes = token_span(tokenizer, id);
        *find_slot(tokenizer, bytes) = id;
        if (bytes.length == 1 && tokenizer_reads_bytes(tokenizer))
            tokenizer->byte_ids[(uint8_t)bytes.data[0]] = id;
    }
    return STATUS_OK;
}

bool ends_turns(Span text) {
    for (size_t i = 0; i < COUNT_OF(TURN_ENDERS); i++)
        if (span_equal(text, span_of(TURN_ENDERS[i])))
            return true;
    return false;
}

Status vocabulary_build(Tokenizer *tokenizer, Spelling *spellings, size_t count) {
    tokenizer->offsets = calloc(count + 1, sizeof *tokenizer->offsets);
    tokenizer->traits = calloc(count + 1, sizeof *tokenizer->traits);
    if (!tokenizer->offsets || !tokenizer->traits)
        return FAIL_NO_MEMORY();
    tokenizer->size = (int32_t)count;
    for (int32_t id = 0; id < tokenizer->size; id++) {
        Spelling *spelling = &spellings[id];
        if (!spelling->text.length)
            spelling->traits = 0;
        if ((spelling->traits & TOKEN_ADDED) && ends_turns(spelling->text))
            spelling->traits |= TOKEN_CONTROL | TOKEN_END;
        /* Only in the raw text is it known which bytes may spell a control token. */
        if (spelling->traits & TOKEN_CONTROL)
            spelling->traits &= ~TOKEN_NORMALISED;
        TRY(append_token(tokenizer, id, *spelling));
    }
    TRY(index_tokens(tokenizer));
    TRY(added_build(tokenizer, spellings, false, &tokenizer->added));
    return added_build(tokenizer, spellings, true, &tokenizer->added_normalised);
}

void vocabulary_mark_end(Tokenizer *tokenizer, const json_t *id) {
    json_int_t value = json_integer_value(id);
    if (json_is_integer(id) && value >= 0 && value < tokenizer->size)
        tokenizer->traits[value] |= TOKEN_END;
}

void vocabulary_finish(Tokenizer *tokenizer) {
    /* <|end|> closes a turn in Phi's format, but only one message of several in gpt-oss's. */
    int32_t end = tokenizer_find_added(tokenizer, "<|end|>");
    if (end != NO_TOKEN && tokenizer_find_added(tokenizer, "<|channel|>") == NO_TOKEN)
        tokenizer->traits[end] |= TOKEN_END;
    if (tokenizer->eos != NO_TOKEN)
        tokenizer->traits[tokenizer->eos] |= TOKEN_END;

    if (tokenizer_reads_bytes(tokenizer) && !tokenizer->ranks && !tokenizer->whole_words) {
        free(tokenizer->by_text.slots);
        tokenizer->by_text = (Index){0};
    }
    char *trimmed = realloc(tokenizer->text.data, tokenizer->text.length + 1);
    if (trimmed)
        tokenizer->text = (Bytes){
            .data = trimmed, .length = tokenizer->text.length, .capacity = tokenizer->text.length + 1};
}

static bool has_trait(const Tokenizer *tokenizer, int32_t id, unsigned trait) {
    return id >= 0 && id < tokenizer->size && (tokenizer->traits[id] & trait);
}

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->size;
}

int32_t tokenizer_bos(const Tokenizer *tokenizer) {
    return tokenizer->bos;
}

int32_t tokenizer_eos(const Tokenizer *tokenizer) {
    return tokenizer->eos;
}

bool tokenizer_is_end(const Tokenizer *tokenizer, int32_t id) {
    return has_trait(tokenizer, id, TOKEN_END);
}

bool tokenizer_is_control(const Tokenizer *tokenizer, int32_t id) {
    return has_trait(tokenizer, id, TOKEN_CONTROL);
}

const char *tokenizer_bytes(const Tokenizer *tokenizer, int32_t id, size_t *length) {
    Span bytes = id >= 0 && id < tokenizer->size ? token_span(tokenizer, id) : span_of("");
    *length = bytes.length;
    return bytes.data;
}
