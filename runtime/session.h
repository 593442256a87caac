/* One sequence of tokens: the state of each layer after it, and the logits of the next token. */
#ifndef RUNTIME_SESSION_H
#define RUNTIME_SESSION_H

#include "runtime/model.h"

struct offload_session {
    offload_model *model;
    offload_session_options options;
    UserObserver watcher;
    uint32_t length;
    uint32_t reserved; /* tokens that its pages are sure to hold */
    uint32_t text;     /* the id under which the cache policy tracks its routing */
    void *states[MAX_LAYERS];
    StateMemory memory[PLACE_COUNT];
    float *logits;
    bool has_logits;
    uint32_t context;      /* the length that its states were sized for */
    offload_session *next; /* in the model's list */

    /* While a GPU may yet fail, the session remembers its tokens. A saved state does not bring its own. */
    int32_t *tokens;         /* or NULL */
    uint32_t unknown_tokens; /* this many at the start came from a saved state, and are not in `tokens` */
    bool stale; /* its states went with the GPU, and must be computed again before they are used */
};

/* Takes the pages that a sequence of this length needs. */
Status session_reserve(offload_session *session, size_t length);
Status session_check_length(const offload_session *session, size_t length);
/* Gives all its pages back to the arena, and zeroes its states. */
void session_release_pages(offload_session *session);
/* Gives back the pages that its present length does not need. */
void session_release_spare_pages(offload_session *session);

/* Forgets every token, and gives the pages back to the slots. */
void session_empty(offload_session *session);
/* Gives the pages back but keeps the tokens, which makes the session stale. */
void session_lose_state(offload_session *session);
/* Computes a stale session's states again. Call it before they are used. */
Status session_refresh(offload_session *session);

/* Fails unless every token is in the vocabulary. */
Status session_check_tokens(const offload_session *session, const int32_t *tokens, size_t count);

/* The tokens that one pass adds to a session. */
typedef struct {
    offload_session *session;
    const int32_t *tokens;
    uint32_t count;
} SessionTokens;

/* Is called once for each row, when the session's logits are those that follow token number `row` of its
 * part. In a verify pass, it returns whether the next token is to be kept. */
typedef bool RowJudge(void *user, uint32_t session, uint32_t row);

/* Decodes or verifies the tokens of several sessions in one pass. `judge` may be NULL. The sessions keep only
 * the tokens that it accepts, and have the logits that follow those. */
Status sessions_advance(PassKind kind, const SessionTokens *parts, uint32_t count, RowJudge *judge,
                        void *user);

/* Runs the model's MTP head. Each part has the token that follows its session, and then the guesses so far,
 * each from a call of its own. It leaves the logits of the next guess in place of the session's, and changes
 * nothing else. The last pass of each session must have been a whole one, with no restore or truncation
 * since.
 */
Status sessions_predict(const SessionTokens *parts, uint32_t count);

enum { STATE_VERSION = 2 };

/* Returns the id that saved states of this format version carry, so that only a matching model restores them.
 */
uint64_t session_state_id(const offload_model *model, uint32_t version);

#endif
