/* The entries of DeepSeek V4.1's compressed attention. Only a few layers make entries, and a few more choose
 * among them. Every other layer uses the latest entries and the latest choice. One layer may also pick blocks
 * of candidates, to which the later layers' choices then keep. */
#ifndef RUNTIME_LAYERS_SPARSE_SHARED_ENTRIES_H
#define RUNTIME_LAYERS_SPARSE_SHARED_ENTRIES_H

#include "runtime/layers/sparse/compressed_attention.h"

/* What the layers of a model share. */
typedef struct SharedEntries SharedEntries;

SharedEntries *shared_entries_create(NetworkBuilder *builder, const IndexerSpec *indexer);
/* Returns the source for the layer that is being built, or NULL if its ratio is 0. */
const EntrySource *shared_entries_source(NetworkBuilder *builder, SharedEntries *shared,
                                         const CompressedSpec *spec);

#endif
