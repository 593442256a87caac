/* The files that outlast a request: saved conversations, checkpoints and small notes, each a list of tokens
 * and perhaps a session's bytes. The folder is the only index, so servers may share one. A failure here only
 * costs time later: it is logged, and never fails a request. docs/server.md specifies the files. */
#ifndef RUNTIME_SERVER_STORE_H
#define RUNTIME_SERVER_STORE_H

#include <stdio.h>

#include "runtime/offload.h"
#include "runtime/server/blob.h"

enum { STORE_MAX_STATES = 64, EXCERPT_TOKENS = 8 };

typedef enum { STORED_STATE, STORED_CHECKPOINT, STORED_NOTE, STORED_PARTIAL, STORED_KINDS } StoredKind;

typedef struct Store Store;

typedef struct {
    StoredKind kind;
    uint64_t key;
    const int32_t *tokens;
    size_t count;
    uint64_t detail;
} Record;

/* How a stored list of tokens compares with another. */
typedef struct {
    uint64_t key, detail;
    size_t count, common;
    int32_t after[EXCERPT_TOKENS]; /* its own tokens from `common` on, as far as it has any */
} Match;

/* With no `path`, a folder that store_close removes. NULL, having said why, if it cannot be used; the other
 * calls then do nothing. */
Store *store_open(const char *path, uint64_t limit);
/* Before any of the calls below. */
void store_set_model(Store *store, uint64_t state_id);
void store_close(Store *store);

/* `session` is NULL for a note. Makes room by removing what was used longest ago. */
bool store_write(Store *store, const Record *record, const offload_session *session);
void store_remove(Store *store, StoredKind kind, uint64_t key);
/* Compares every state or checkpoint with the tokens. Returns how many matches it wrote. */
size_t store_match(Store *store, StoredKind kind, const int32_t *tokens, size_t count,
                   Match matches[STORE_MAX_STATES]);
/* Checks the file, and counts as a use. It is left at the session's bytes, for store_load or fclose. `tokens`
 * may be NULL, or gets the file's. */
FILE *store_read(Store *store, StoredKind kind, uint64_t key, uint64_t *detail, Blob *tokens);
/* Closes the file, and removes it if it is damaged. */
bool store_load(Store *store, StoredKind kind, uint64_t key, FILE *file, offload_session *session);

#endif
