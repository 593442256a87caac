#!/usr/bin/env python3
"""Build a small random checkpoint with transformers and record its logits.

OUTDIR receives config.json and model.safetensors (float32, from save_pretrained),
reference.json (a JSON list of token ids) and reference.f32 (little-endian float32
logits, one row of vocab_size values per token). The seed picks shapes and weights.
"""

import argparse
import json
import math
import random
from pathlib import Path
from typing import Any

import sparse_families
import torch
import transformers

Config = dict[str, Any]

FAMILIES = [
    "llama",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "granitemoe",
    "granitemoehybrid",
    "nemotron_h",
    "gpt_oss",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe",
    "minimax_m2",
    "mimo_v2_flash",
    "gemma4",
    "qwen3_next",
    "qwen3_5_moe",
    "qwen4_exp",
    "kimi_linear",
    "deepseek_v4",
    "glm_moe_dsa",
    "deepseek_v32",
    "muse_glimmer",
    "qwen3",
    "qwen3_5",
    "glm5_next",
    "minimax_m3_vl",
]
TEXT_TOWERS = {"gemma4", "qwen3_5", "qwen3_5_moe", "qwen4_exp"}  # their model_type ends in "_text"
TOKENS = 96
EOS = 2
MIN_MARGIN = 5e-5  # least relative gap at any top-k cut, so that rounding cannot change a choice


def settings(family: str, rng: random.Random, odd: bool) -> Config:
    """The real model's features at toy size; `odd` switches between two published variants."""
    pick = rng.choice
    layers, head_dim = rng.randint(3, 5), pick([32, 64])
    heads, kv_heads = pick([(4, 1), (4, 2), (6, 2), (8, 2), (8, 4)])
    hidden = pick([size for size in (96, 128, 160, 192) if size % heads == 0])
    experts, top_k, width = pick([12, 16, 20]), rng.randint(2, 4), pick([32, 64])
    vocab, theta, window = pick([320, 384, 448]), pick([2e3, 1e4, 5e4]), rng.randint(9, 24)
    period, scale = pick([2, 3]), pick([1.5, 2.0, 2.5])

    def rope(kind: str = "default", **extra: Any) -> Config:
        return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **extra}}

    def yarn(**extra: Any) -> Config:
        return rope("yarn", factor=8.0, original_max_position_embeddings=512, beta_fast=32.0, beta_slow=1.0, **extra)

    def every(n: int, other: str) -> list[str]:
        return [other if (i + 1) % n else "full_attention" for i in range(layers)]

    base = dict(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=224,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=EOS,
        **rope(),
    )
    square = dict(hidden_size=heads * 32, head_dim=32)  # for families that derive head_dim
    local = dict(num_local_experts=experts, num_experts_per_tok=top_k, intermediate_size=width)
    qwen = dict(num_experts=experts, num_experts_per_tok=top_k, moe_intermediate_size=width)
    routed = dict(
        n_routed_experts=experts,
        num_experts_per_tok=top_k,
        moe_intermediate_size=width,
        n_shared_experts=1,
        routed_scaling_factor=scale,
        norm_topk_prob=True,
    )
    ungrouped = dict(n_group=1, topk_group=1, first_k_dense_replace=rng.randint(1, 2))
    grouped = ungrouped | dict(n_group=4, topk_group=2)
    mla = dict(
        num_key_value_heads=heads,
        q_lora_rank=96,
        kv_lora_rank=pick([64, 128]),
        qk_nope_head_dim=head_dim,
        qk_rope_head_dim=32,
        head_dim=32,
        v_head_dim=pick([32, 64]),  # transformers sizes RoPE by head_dim
    )
    delta = qwen | dict(
        shared_expert_intermediate_size=96,
        layer_types=every(period, "linear_attention"),
        linear_num_key_heads=2,
        linear_num_value_heads=pick([4, 6]),
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        **rope(partial_rotary_factor=0.25),
    )
    sections = [2, 1, 1] if head_dim == 32 else [3, 3, 2]
    mrope = rope(partial_rotary_factor=0.25, mrope_section=sections, mrope_interleaved=True)
    # Sixteen indexer heads make exact ties between all-zero ReLU scores very unlikely.
    indexer = dict(index_n_heads=16, index_head_dim=64)

    match family:
        case "llama":
            return (
                base
                | dict(tie_word_embeddings=odd)
                | rope(
                    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
                )
            )
        case "mixtral":
            return base | square | local
        case "qwen2_moe":
            return base | square | qwen | dict(shared_expert_intermediate_size=96, norm_topk_prob=False)
        case "qwen3":
            return base | dict(tie_word_embeddings=odd)
        case "qwen3_moe":
            return base | qwen | dict(norm_topk_prob=True)
        case "olmoe":
            return (
                base
                | square
                | dict(
                    num_experts=experts, num_experts_per_tok=top_k, intermediate_size=width, num_key_value_heads=heads
                )
            )
        case "granitemoe":
            return (
                base
                | square
                | local
                | dict(
                    tie_word_embeddings=True,
                    embedding_multiplier=2 * scale,
                    attention_multiplier=0.25,
                    residual_multiplier=0.7,
                    logits_scaling=1.25,
                )
            )
        case "granitemoehybrid":
            no_experts = dict(num_local_experts=0, num_experts_per_tok=0)
            return (
                settings("granitemoe", rng, odd)
                | dict(hidden_size=128, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=layers)
                | dict(layer_types=every(period, "linear_attention"), position_embedding_type="nope")
                | dict(shared_intermediate_size=96, mamba_n_heads=4, mamba_d_state=pick([16, 48]), mamba_chunk_size=32)
                | (no_experts if odd else {})
            )
        case "nemotron_h":
            blocks = ["linear_attention", "moe", "linear_attention", "full_attention", "moe"]
            del base["num_hidden_layers"], base["rope_parameters"]
            return (
                base
                | routed
                | dict(layers_block_type=blocks, moe_shared_expert_intermediate_size=96, layer_norm_epsilon=1e-3)
                | dict(mamba_num_heads=pick([4, 6]), mamba_head_dim=32, n_groups=2, ssm_state_size=pick([16, 48]))
                # transformers takes time_step_min for a floor on the steps. The published code and llama.cpp have none.
                | dict(moe_latent_size=64 if odd else None, time_step_min=1e-9, chunk_size=32)
            )
        case "gpt_oss":
            return base | local | yarn(truncate=False) | dict(sliding_window=window)
        case "deepseek_v2":
            lite = dict(q_lora_rank=None, topk_method="greedy") | ungrouped
            large = dict(topk_method="group_limited_greedy") | grouped
            return (
                base
                | routed
                | mla
                | (large if odd else lite)
                | yarn(mscale=0.707, mscale_all_dim=0.707)
                | dict(n_shared_experts=2, norm_topk_prob=False, scoring_func="softmax")
            )
        case "deepseek_v3":
            return (
                base
                | routed
                | mla
                | grouped
                | yarn(mscale=1.0, mscale_all_dim=1.0)
                | dict(scoring_func="sigmoid", num_nextn_predict_layers=0)
            )
        case "glm4_moe":
            return (
                base
                | routed
                | ungrouped
                | rope(partial_rotary_factor=0.5)
                | dict(attention_bias=True, use_qk_norm=odd, num_nextn_predict_layers=0)
            )
        case "minimax_m2":
            return (
                base | local | rope(partial_rotary_factor=0.5) | dict(rotary_dim=head_dim // 2, scoring_func="sigmoid")
            )
        case "mimo_v2_flash":
            windowed = rope(partial_rotary_factor=0.5)["rope_parameters"]
            ropes = dict(sliding_attention=windowed, full_attention=windowed | dict(rope_theta=10 * theta))
            return (
                base
                | dict(
                    num_key_value_heads=1 if heads == 6 else min(kv_heads, 2),  # windowed layers have twice as many
                    head_dim=head_dim + 32,
                    v_head_dim=head_dim,
                    n_routed_experts=experts,
                    num_experts_per_tok=top_k,
                    moe_intermediate_size=width,
                    layer_types=["full_attention"] + every(period + 1, "sliding_attention")[1:],
                    sliding_window=window,
                    attention_value_scale=None if odd else 0.707,
                    rope_parameters=ropes,
                )
            )
        case "gemma4":
            full = dict(rope_type="proportional", rope_theta=10 * theta, partial_rotary_factor=0.25)
            return base | dict(
                enable_moe_block=True,
                num_experts=experts,
                top_k_experts=top_k,
                moe_intermediate_size=width,
                layer_types=every(period, "sliding_attention")[:-1] + ["full_attention"],
                sliding_window=window,
                attention_k_eq_v=True,
                global_head_dim=2 * head_dim,
                num_global_key_value_heads=max(1, kv_heads // 2),
                hidden_size_per_layer_input=0,
                final_logit_softcapping=8.0,
                tie_word_embeddings=True,
                rope_parameters=dict(full_attention=full, sliding_attention=rope()["rope_parameters"]),
            )
        case "qwen3_next":
            return base | delta | dict(full_attention_interval=period)
        case "qwen3_5":
            dense = {key: value for key, value in delta.items() if key not in qwen and "expert" not in key}
            return base | dense | mrope | dict(full_attention_interval=period, tie_word_embeddings=odd)
        case "qwen3_5_moe":
            return base | delta | mrope | dict(full_attention_interval=period)
        case "qwen4_exp":
            return (
                base
                | delta
                | mrope
                | dict(
                    full_attention_interval=period,
                    output_gate_type="sigmoid",
                    hc_count=4,
                    hc_lowrank=32,
                    ple_layer_ids=[period - 1],
                    ple_embed_dim=128,
                    heads_per_ngram=2,
                    ngram_vocab_size_base=rng.randint(200, 400),
                    split_ngram_parts=4,
                    indexer_n_heads=16,
                    indexer_kv_heads=1,
                    indexer_head_dim=32,
                    indexer_compress_ratio=4,
                    indexer_budget=pick([16, 24]),
                )
            )
        case "kimi_linear":
            numbers = range(1, layers + 1)  # this family counts layers from one
            full_layers = [n for n in numbers if n % period == 0 or n == layers]
            return (
                base
                | mla
                | dict(
                    num_experts=experts,
                    num_experts_per_token=top_k,
                    moe_intermediate_size=width,
                    num_shared_experts=1,
                    routed_scaling_factor=scale,
                    first_k_dense_replace=1,
                    q_lora_rank=None,
                    moe_router_activation_func="sigmoid",
                    linear_attn_config=dict(
                        head_dim=32,
                        num_heads=heads,
                        short_conv_kernel_size=4,
                        full_attn_layers=full_layers,
                        kda_layers=[n for n in numbers if n not in full_layers],
                    ),
                )
            )
        case "deepseek_v4":
            sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
            return (
                base
                | routed
                | indexer
                | yarn()
                | dict(
                    intermediate_size=width,
                    num_key_value_heads=1,
                    head_dim=head_dim + 32,
                    qk_rope_head_dim=32,
                    q_lora_rank=96,
                    o_groups=2,
                    o_lora_rank=64,
                    sliding_window=window,
                    index_topk=rng.randint(4, 8),
                    layer_types=["sliding_attention", sparse, heavy, sparse, heavy][:layers],
                    compress_rates={sparse: 4, heavy: pick([16, 32])},
                    rope_theta=theta,
                    compress_rope_theta=4 * theta,
                    num_hash_layers=rng.randint(1, 2),
                    swiglu_limit=scale,
                    num_nextn_predict_layers=0,
                )
            )
        case "glm_moe_dsa":
            kinds = ["shared" if odd and i in (2, 3) else "full" for i in range(layers)]
            return (
                base
                | routed
                | mla
                | ungrouped
                | indexer
                | dict(index_topk=window, indexer_types=kinds, scoring_func="sigmoid", num_nextn_predict_layers=0)
            )
        case "deepseek_v32":
            extra = dict(index_topk=window, scoring_func="sigmoid", num_nextn_predict_layers=0)
            return base | routed | mla | grouped | indexer | yarn(mscale=1.0, mscale_all_dim=1.0) | extra
        case "glm5_next":
            return sparse_families.glm5_next(base | routed | mla | ungrouped | indexer, rng, odd)
        case "minimax_m3_vl":
            extra = rope(partial_rotary_factor=0.5) | dict(routed_scaling_factor=scale)
            return sparse_families.minimax_m3(base | local | extra, rng)
        case "muse_glimmer":
            return base | dict(
                sliding_window=window, qk_scale_factor=scale, output_multiplier=0.8, final_logit_softcapping=8.0
            )
    raise ValueError(f"unknown family {family}")


def create(family: str, values: Config) -> transformers.PreTrainedModel:
    options = dict(attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
    if family == "muse_glimmer":  # transformers has no text-only head for it: add a token vision tower
        vision = dict(
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            patch_size=4,
            pos_emb_height=2,
            pos_emb_width=2,
        )
        config = transformers.AutoConfig.for_model(
            family, text_config=values, vision_config=vision, out_hidden_size=128, projector_hidden_size=32
        )
        return transformers.AutoModelForImageTextToText.from_config(config, **options).eval()
    if tower := sparse_families.VISION_TOWERS.get(family):
        wrapper = sparse_families.WRAPPER_SETTINGS.get(family, {})
        config = transformers.AutoConfig.for_model(family, text_config=values, vision_config=tower, **wrapper)
        return transformers.AutoModelForImageTextToText.from_config(config, **options).eval()
    config = transformers.AutoConfig.for_model(family + "_text" * (family in TEXT_TOWERS), **values)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def randomise(model: transformers.PreTrainedModel, family: str) -> None:
    """Give every stored tensor values that matter, keeping activations near unit size."""
    config = model.config.get_text_config()
    for name, tensor in model.state_dict().items():
        fan_in = tensor.shape[-1]
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, :fan_in])
        elif name.endswith("layer_multipliers"):
            tensor.random_(2**40, 2**45).bitwise_or_(1)
        elif not tensor.is_floating_point():
            continue  # sizes and offsets of the n-gram table follow from the config
        elif name.endswith(("A_log", "dt_bias")):
            tensor.uniform_(-3.0, 0.5)  # from short to long memory
        elif name.endswith("e_score_correction_bias"):
            tensor.uniform_(-0.15, 0.15)
        elif name.endswith("sinks"):
            tensor.uniform_(0.5, 3.0)
        elif name.endswith("position_bias"):
            tensor.normal_()
        elif name.endswith("bias"):
            tensor.uniform_(-0.5, 0.5)
        elif tensor.dim() == 1:  # norm weights and scales: spread around their default of 0 or 1
            tensor.add_(torch.empty_like(tensor).uniform_(0.1, 0.5) * torch.randn_like(tensor).sign())
            if family == "gemma4" and "q_norm" in name:
                tensor.mul_(2 / math.sqrt(fan_in))  # its attention has no 1/sqrt(d) of its own
        elif (
            "ngram_embedding" in name
            or ".embeddings." in name
            or ("embed_tokens" in name and not config.tie_word_embeddings)
        ):
            tensor.normal_()
        elif family == "gpt_oss" and ".experts." in name:  # stored [in, out]; must reach the clamp at 7
            tensor.normal_(std=(3.0 if "gate_up" in name else 0.15) / math.sqrt(tensor.shape[1]))
        elif family == "minimax_m3_vl" and "mlp." in name and ".gate." not in name:  # must reach the clamp at 7
            tensor.normal_(std=(3.0 if "gate_up" in name else 0.15) / math.sqrt(fan_in))
        elif family == "qwen4_exp" and "lm_head" in name:  # its last mixer shrinks the signal
            tensor.normal_(std=3.2 / math.sqrt(fan_in))
        else:
            loud = any(part in name for part in ("lm_head", "embed_tokens", ".experts.down_proj"))
            tensor.normal_(std=(1.6 if loud else 1.0) / math.sqrt(fan_in))


def coarsen(model: transformers.PreTrainedModel, largest: int) -> None:
    """Round every matrix to whole numbers up to `largest` times a power of two, so that it compresses well."""
    for tensor in model.parameters():
        if tensor.is_floating_point() and tensor.dim() >= 2:
            rms = tensor.square().mean().sqrt().item()
            step = 2.0 ** math.ceil(math.log2(rms / math.sqrt(largest)))
            tensor.copy_((tensor / step).round().clamp(-largest, largest).int() * step)  # avoids negative zero


class TopKMargin(torch.overrides.TorchFunctionMode):
    """Records the closest call among all top-k selections (routers and indexers)."""

    least = math.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) and (k := result.values.shape[-1]) < args[0].shape[-1]:
            ranked = args[0].sort(descending=True).values.reshape(-1, args[0].shape[-1])
            ranked = ranked[ranked[:, k] > -1e30]  # drop rows whose runner-up is masked out
            ranked = ranked.nan_to_num(posinf=0.0)  # MiniMax-M3 gives a query's own block an infinite score
            gaps = (ranked[:, k - 1] - ranked[:, k]) / ranked[:, : k + 1].abs().amax(dim=1)
            self.least = min([self.least, *gaps.nan_to_num(0.0).tolist()])
        return result


def reference(model: transformers.PreTrainedModel, rng: random.Random) -> tuple[list[int], torch.Tensor]:
    """Draw token sequences until one has no near-tie; return it with its logits."""
    vocab = model.config.get_text_config().vocab_size
    for _ in range(200):
        tokens = [rng.randrange(EOS + 1, vocab) for _ in range(TOKENS)]
        tokens[rng.randrange(TOKENS // 4, TOKENS // 2)] = EOS  # qwen4_exp restarts its n-grams here
        with TopKMargin() as margin:
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        if margin.least >= MIN_MARGIN:
            return tokens, logits
    raise SystemExit("every token sequence had a near-tie; try another seed")


@torch.no_grad()
def build(family: str, out: Path, seed: int, coarse: int = 0, changes: Config | None = None) -> None:
    rng = random.Random(f"{family}/{seed}")
    torch.manual_seed(rng.getrandbits(32))
    model = create(family, settings(family, rng, seed % 2 == 1) | (changes or {}))
    randomise(model, family)
    if coarse:
        coarsen(model, coarse)
    tokens, logits = reference(model, rng)
    model.save_pretrained(out)
    (out / "reference.json").write_text(json.dumps(tokens) + "\n")
    logits.numpy().astype("<f4").tofile(out / "reference.f32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--coarse", action="store_const", const=4, default=0, help="round matrices to nine levels")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    build(args.family, args.outdir, args.seed, args.coarse)


if __name__ == "__main__":
    main()
