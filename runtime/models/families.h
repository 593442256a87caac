/* The model families. To add one, write its file and give it a row in families.c. */
#ifndef RUNTIME_MODELS_FAMILIES_H
#define RUNTIME_MODELS_FAMILIES_H

#include "runtime/builder/builder.h"

/* Finds the source's family and builds it. Refuses a model with a tensor that its family does not use. */
Status network_build(const ModelSource *source, KvType kv_type, Network **network);

void build_deepseek_v2(Builder *builder);
void build_deepseek_v3(Builder *builder);
void build_deepseek_v32(Builder *builder);
void build_deepseek_v4(Builder *builder);
void build_gemma4(Builder *builder);
void build_glm4_moe(Builder *builder);
void build_glm_moe_dsa(Builder *builder);
void build_gpt_oss(Builder *builder);
void build_granitemoe(Builder *builder);
void build_kimi_linear(Builder *builder);
void build_llama(Builder *builder);
void build_minimax_m2(Builder *builder);
void build_mixtral(Builder *builder);
void build_muse_glimmer(Builder *builder);
void build_olmoe(Builder *builder);
void build_qwen2_moe(Builder *builder);
void build_qwen3_5_moe(Builder *builder);
void build_qwen3_moe(Builder *builder);
void build_qwen3_next(Builder *builder);
void build_qwen4_exp(Builder *builder);
void build_spark2_5(Builder *builder);

#endif
