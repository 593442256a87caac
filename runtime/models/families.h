/* The model families. To add one, write its file and give it a row in families.c. */
#ifndef RUNTIME_MODELS_FAMILIES_H
#define RUNTIME_MODELS_FAMILIES_H

#include "runtime/builder/builder.h"

/* Finds the source's family and builds it. Refuses a model with a tensor that its family does not use.
 * `draft_source` is where to look for an MTP head: `source` itself, a file of the head's own, or NULL. A head
 * that cannot be built is left out, with a note. */
Status network_build(const ModelSource *source, const ModelSource *draft_source, KvType kv_type,
                     Network **network);

void build_deepseek_v2(NetworkBuilder *builder);
void build_deepseek_v3(NetworkBuilder *builder);
void build_deepseek_v32(NetworkBuilder *builder);
void build_deepseek_v4(NetworkBuilder *builder);
void build_deepseek_v41(NetworkBuilder *builder);
void build_gemma4(NetworkBuilder *builder);
void build_glm4_moe(NetworkBuilder *builder);
void build_glm5_next(NetworkBuilder *builder);
void build_glm_moe_dsa(NetworkBuilder *builder);
void build_gpt_oss(NetworkBuilder *builder);
void build_granitemoe(NetworkBuilder *builder);
void build_granitemoehybrid(NetworkBuilder *builder);
void build_inkling2(NetworkBuilder *builder);
void build_inkling2_loop(NetworkBuilder *builder);
void build_kimi_k3(NetworkBuilder *builder);
void build_kimi_linear(NetworkBuilder *builder);
void build_llama(NetworkBuilder *builder);
void build_mimo_v2(NetworkBuilder *builder);
void build_minimax_m2(NetworkBuilder *builder);
void build_minimax_m3(NetworkBuilder *builder);
void build_mixtral(NetworkBuilder *builder);
void build_muse_glimmer(NetworkBuilder *builder);
void build_nemotron_h(NetworkBuilder *builder);
void build_olmoe(NetworkBuilder *builder);
void build_qwen2_moe(NetworkBuilder *builder);
void build_qwen3(NetworkBuilder *builder);
void build_qwen3_5(NetworkBuilder *builder);
void build_qwen3_5_moe(NetworkBuilder *builder);
void build_qwen3_moe(NetworkBuilder *builder);
void build_qwen3_next(NetworkBuilder *builder);
void build_qwen4_exp(NetworkBuilder *builder);
void build_spark2_5(NetworkBuilder *builder);

#endif
