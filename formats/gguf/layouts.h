/* Converters store the same model in several ways: they stack matrices that read the same input, and Ollama's
 * has names and keys of its own. This rewrites a source's description into llama.cpp's plain layout, which is
 * the only one that the families know. No weight is moved, since a stacked matrix's parts are runs of rows.
 */
#ifndef FORMATS_GGUF_LAYOUTS_H
#define FORMATS_GGUF_LAYOUTS_H

#include "formats/source.h"

/* The source's tensors must be sorted by name, and are no longer sorted afterwards. A source in the plain
 * layout is not changed, so this also suits a pack, which has the plain tensors and the original metadata. */
Status gguf_split_stacked_matrices(ModelSource *source);

/* Corrects the metadata and the tensors' names. The same holds as above, but the tensors may be in any order.
 */
Status gguf_undo_ollama_layout(ModelSource *source);

#endif
