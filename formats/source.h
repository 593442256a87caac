/* A model as it lies on disk, whatever its format: a config and named tensors. Only headers are read. */
#ifndef FORMATS_SOURCE_H
#define FORMATS_SOURCE_H

#include <jansson.h>

#include "io/folder.h"

enum { MAX_TENSOR_RANK = 6 };

typedef struct {
    char *name;
    char type[12]; /* as the source spells it; there may be no kernel for it */
    uint32_t rank;
    uint64_t shape[MAX_TENSOR_RANK]; /* outermost first */
    Extent data;                     /* of length 0 if the type's size is unknown */
} Tensor;

/* Says whose spelling the config's keys and the tensors' names follow. */
typedef enum { NAMING_GGUF, NAMING_TRANSFORMERS } Naming;

typedef struct {
    char *path; /* for messages */
    Naming naming;
    json_t *config; /* GGUF metadata under its own keys, whose strings may not be UTF-8; or config.json */
    Folder *folder; /* where the parts, the shards and the tokenizer files are */
    Tensor *tensors;
    size_t tensor_count, tensor_capacity; /* once the source is open, the tensors are sorted by name */
    File **files;
    size_t file_count;
    uint64_t stated_fingerprint; /* in a pack, that of the model it was made from */
    bool config_only;            /* it has no tensors: see assumed.h */
} ModelSource;

/* Says how much of a model its reader needs. A vocabulary needs no tensors, and a folder that has one needs
 * no config.json. A plan takes the tensors if there are any, and otherwise makes do with a config, in a
 * folder or as a file of any name. */
typedef enum { SOURCE_WHOLE, SOURCE_VOCABULARY, SOURCE_PLAN } SourceScope;

/* Opens a model on this machine. `path` is a model file (any part of a split one) or a folder. */
Status source_open(const char *path, SourceScope scope, ModelSource **source);
/* Opens identical copies of a pack, at most MAX_COPIES, any one of which is enough. */
Status source_open_copies(const char *const *paths, size_t count, SourceScope scope, ModelSource **out);
/* Opens the file `name` in a folder, or the folder itself if `name` is NULL. The source takes
 * over the folder, on failure too. */
Status source_open_in(Folder *folder, const char *name, SourceScope scope, ModelSource **out);
void source_close(ModelSource *source);

/* Names the files that the runtime reads from a Hugging Face folder besides the weights, and those that other
 * tools need to rebuild its tokenizer. The list ends with NULL. */
extern const char *const FOLDER_FILES[];

/* Returns whether an open file is one of the model's own, under any name. */
bool source_has_file(const ModelSource *source, int descriptor);

/* Returns the tensor of this name, or NULL. */
const Tensor *source_tensor(const ModelSource *source, const char *name);
/* Tells this model from unrelated ones by its tensors' names and a small sample of their bytes, wherever its
 * files are moved. Usage profiles and saved sessions of version 1 depend on the exact value. */
Status source_fingerprint(const ModelSource *source, uint64_t *fingerprint);

/* ---- The rest is for the readers of each format. ---- */

/* Opens a file of the folder, which the source then owns. */
Status source_add_file(ModelSource *source, const char *name, File **file);
/* Copies the tensor and its name. Refuses one that lies outside its file. */
Status source_add_tensor(ModelSource *source, const Tensor *tensor);
/* Frees the list of tensors, and leaves it empty. */
void source_free_tensors(ModelSource *source);
/* Fails for a file that is not of the `expected` kind, and says what it looks like instead. */
Status source_fail_wrong_kind(const File *file, const char *expected);
/* Computes the bytes of a tensor from its type and shape; they are 0 for an unknown type. Returns false if
 * the shape is impossible. */
bool tensor_bytes(const Tensor *tensor, uint64_t *bytes);

#endif
