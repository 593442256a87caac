/* A model's tokenizer and chat template. */
#ifndef RUNTIME_TEXT_VOCAB_H
#define RUNTIME_TEXT_VOCAB_H

#include <pthread.h>

#include "formats/source.h"
#include "runtime/offload.h"
#include "runtime/text/grammar/trie.h"
#include "runtime/text/jinja/chat_template.h"

struct offload_vocab {
    Tokenizer *tokenizer;
    ChatTemplate *chat; /* NULL if the model has none */
    pthread_mutex_t trie_lock;
    Trie trie; /* built when a grammar first needs it */
};

/* Returns STATUS_NOT_FOUND if the model has no vocabulary. */
Status vocab_from_source(const ModelSource *source, offload_vocab **vocab);
/* Refuses NULL, which stands for a model without a vocabulary. */
Status vocab_check(const offload_vocab *vocab);
/* Sets *chosen to the model's template. If `source` is given, that is compiled and chosen instead, and the
 * caller destroys it through *custom. */
Status vocab_choose_template(const offload_vocab *vocab, const char *source, ChatTemplate **custom,
                             const ChatTemplate **chosen);
/* Returns the trie of all tokens, building it on the first call. Any thread may call this. */
Status vocab_trie(const offload_vocab *vocab, const Trie **trie);

#endif
