/* The store keeps the files that outlast a request: saved conversations, checkpoints and small notes. Each is
 * a list of tokens, and perhaps a session's bytes. A failure here only costs time later, so it is logged and
 * never fails a request. docs/reference/file-formats.md specifies the files. */
#ifndef RUNTIME_PROGRAMS_SERVE_PREFIX_CACHE_STORE_H
#define RUNTIME_PROGRAMS_SERVE_PREFIX_CACHE_STORE_H

#include <stdio.h>

#include "runtime/offload.h"
#include "runtime/programs/serve/api/blob.h"

enum { STORE_MAX_STATES = 64, EXCERPT_TOKENS = 8 };

typedef enum { STORED_STATE, STORED_CHECKPOINT, STORED_NOTE, STORED_PARTIAL, STORED_KINDS } StoredKind;

typedef struct Store Store;

typedef struct {
    StoredKind kind;
    uint64_t model, key;
} StoredId;

typedef struct {
    StoredKind kind;
    uint64_t key;
    const int32_t *tokens;
    size_t count;
    uint64_t detail; /* of a state, one more than its lasting tokens; of a note, the hash of its reasoning */
} StateRecord;

/* How a stored list of tokens compares with another. */
typedef struct {
    StoredId id;
    bool doubtful; /* its model's id is of version 1, which a close relative of the model has too */
    uint64_t detail;
    size_t count, common;          /* its tokens, and how many of the first agree */
    int32_t after[EXCERPT_TOKENS]; /* its own tokens from `common` on, as far as it has any */
} PrefixMatch;

/* Opens the store in a folder, or with no `path` in files that have no names. Returns NULL, having said why,
 * if it cannot be used; the other calls then do nothing. */
Store *store_open(const char *path, uint64_t limit);
/* Chooses the model whose files the calls below see. Nothing else may be using the store meanwhile. */
void store_set_model(Store *store, const offload_model_info *model);
void store_close(Store *store);

/* Every write makes room by removing what was used longest ago. */
bool store_write_note(Store *store, const StateRecord *record);

/* A state or a checkpoint is written in steps, between which the model may do other work. */
typedef struct {
    Store *store;
    StoredId id, partial;
    FILE *file;
    offload_state_writer *writer;
} StateWriting;

typedef enum { WRITING_GOES_ON, WRITING_DONE, WRITING_FAILED } WritingProgress;

bool store_begin_state(Store *store, const StateRecord *record, const offload_session *session,
                       StateWriting *writing);
/* Writes one step. After any result but WRITING_GOES_ON, the writing has been cleaned up. */
WritingProgress store_continue_state(StateWriting *writing);
void store_abandon_state(StateWriting *writing);

void store_remove(Store *store, StoredId id);
/* Compares every state or checkpoint with the tokens. Returns how many matches it wrote. */
size_t store_match(Store *store, StoredKind kind, const int32_t *tokens, size_t count,
                   PrefixMatch matches[STORE_MAX_STATES]);
/* Opens and checks a file, and marks it as used. It is left at the session's bytes, for store_load or fclose.
 */
FILE *store_read(Store *store, StoredId id);
/* Restores the session from the file and closes that. A damaged file is removed. */
bool store_load(Store *store, StoredId id, FILE *file, offload_session *session);
bool store_read_note(Store *store, uint64_t key, uint64_t *detail, Blob *tokens);

#endif
