/* A model's tokenizer and chat template. */
#ifndef RUNTIME_VOCAB_H
#define RUNTIME_VOCAB_H

#include "formats/chat.h"
#include "formats/source.h"
#include "runtime/offload.h"

struct offload_vocab {
    Tokenizer *tokenizer;
    ChatTemplate *chat; /* NULL if the model has none */
};

/* STATUS_NOT_FOUND if the model has no vocabulary. */
Status vocab_from_source(const ModelSource *source, offload_vocab **vocab);

#endif
