/* The model families. To add one, write its file and give it a row in families.c. */
#ifndef RUNTIME_MODELS_FAMILIES_H
#define RUNTIME_MODELS_FAMILIES_H

#include "runtime/builder.h"

/* Builds the family that the source names. */
void family_build(Builder *builder);

void build_granitemoe(Builder *builder);
void build_llama(Builder *builder);
void build_mixtral(Builder *builder);
void build_olmoe(Builder *builder);
void build_qwen2_moe(Builder *builder);
void build_qwen3_moe(Builder *builder);

#endif
