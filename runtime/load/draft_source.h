/* Finds the file that holds a model's MTP head, where the model does not hold it itself. */
#ifndef RUNTIME_LOAD_DRAFT_SOURCE_H
#define RUNTIME_LOAD_DRAFT_SOURCE_H

#include "formats/source.h"

/* Opens `head_path`. If that is NULL and the model's name is an hf: one, it opens the head that was
 * downloaded with it. *head is NULL if there is none, or none that fits the model. */
Status draft_source_open(const char *name, const char *head_path, const ModelSource *model,
                         ModelSource **head);

#endif
