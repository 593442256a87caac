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

/* Whose spelling the config keys and tensor names follow. */
typedef enum { NAMING_GGUF, NAMING_TRANSFORMERS } Naming;

typedef struct {
    char *path; /* for messages */
    Naming naming;
    json_t *config; /* GGUF metadata under its own keys, whose strings may not be UTF-8; or config.json */
    Folder *folder; /* where the parts, the shards and the tokenizer files are */
    Tensor *tensors;
    size_t tensor_count, tensor_capacity;
    File **files;
    size_t file_count;
    uint64_t stated_fingerprint; /* a pack's */
    bool config_only;            /* it has no tensors: see assumed.h */
} ModelSource;

/* A vocabulary needs no tensors, and a folder that has one needs no config.json. A plan takes the tensors
 * if there are any, and otherwise makes do with a config, in a folder or as a file of any name. */
typedef enum { SOURCE_WHOLE, SOURCE_VOCABULARY, SOURCE_PLAN } SourceScope;

/* `path` is a model file (any part of a split one) or a folder. */
Status source_open(const char *path, SourceScope scope, ModelSource **source);
/* The same for identical copies of a pack, at most MAX_COPIES, any one of which is enough. */
Status source_open_copies(const char *const *paths, size_t count, SourceScope scope, ModelSource **out);
/* The same for the file `name` in a folder, or for the folder itself if `name` is NULL. The source takes
 * over the folder, on failure too. */
Status source_open_in(Folder *folder, const char *name, SourceScope scope, ModelSource **out);
void source_close(ModelSource *source);

/* What the runtime reads from a Hugging Face folder besides the weights, and what other tools need to rebuild
 * its tokenizer. The list ends with NULL. */
extern const char *const FOLDER_FILES[];

/* Whether an open file is one of the model's own, under any name. */
bool source_has_file(const ModelSource *source, int descriptor);

/* NULL if there is none. */
const Tensor *source_tensor(const ModelSource *source, const char *name);
/* Tells this model from unrelated ones by its tensors' names and a small sample of their bytes, wherever its
 * files are moved. Usage profiles and saved sessions of version 1 depend on the exact value. */
Status source_fingerprint(const ModelSource *source, uint64_t *fingerprint);

/* For the readers of each format. */

/* Opens a file of the folder, which the source then owns. */
Status source_add_file(ModelSource *source, const char *name, File **file);
/* Copies the tensor and its name. Refuses one that lies outside its file. */
Status source_add_tensor(ModelSource *source, const Tensor *tensor);
/* Frees the list of tensors, and leaves it empty. */
void source_free_tensors(ModelSource *source);
/* The error for a file that is not `expected`, saying what it looks like instead. */
Status source_fail_wrong_kind(const File *file, const char *expected);
/* The bytes of a tensor of this type and shape, or 0 for an unknown type. False if the shape is impossible.
 */
bool tensor_bytes(const Tensor *tensor, uint64_t *bytes);

#endif
