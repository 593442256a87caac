/* The first step: fills the stream with the tokens' embeddings. If its rows are longer than those, the rest
 * becomes zeros. */
#ifndef RUNTIME_LAYERS_EMBEDDING_H
#define RUNTIME_LAYERS_EMBEDDING_H

#include "runtime/builder/builder.h"

/* `tied` is the output head's matrix if the two are one. Otherwise the table stays on disk, and each
 * token's row is read when it is needed. */
const Layer *embedding_create(NetworkBuilder *builder, uint32_t width, float scale, const Matrix *tied);
/* Returns the rows of the table, and of the head's matrix. They may be padded past the vocabulary. */
uint32_t embedding_table_rows(const NetworkBuilder *builder);
/* Returns enough bytes to read the planes of any one row of a table. */
size_t embedding_row_room(const StoredMatrix *table);

#endif
