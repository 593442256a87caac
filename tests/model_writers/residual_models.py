#!/usr/bin/env python3
"""Writes tiny random checkpoints of Kimi K3 and Inkling-2, with the names that the published ones have.

The transformers that the tests use knows neither. Run as a program, this records them in tests/data/models, with the
logits that llama.cpp gives after its own converter. That needs llama-cpp-python 0.3.38 or later, and its source.
"""

import argparse
import bz2
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

Config = dict[str, Any]

FAMILIES = ["kimi_k3", "inkling2", "inkling2_loop"]
VOCABULARY, PADDED_VOCABULARY, TOKENS = 312, 320, 96
WIDTH, EXPERTS, TOP_K, EXPERT_WIDTH = 64, 12, 3, 32


class Weights:
    """Draws tensors that keep activations near unit size. Matrices hold -1, 0 and 1 times a power of two, so that
    they compress well, and so that FP4 and FP8 store them without loss."""

    def __init__(self, seed: int, prefix: str) -> None:
        self.rng = np.random.RandomState(seed)
        self.prefix = prefix
        self.tensors: dict[str, Any] = {}

    def matrix(self, name: str, *shape: int, gain: float = 1) -> None:
        step = 2.0 ** round(math.log2(gain * math.sqrt(1.5 / shape[-1])))
        self.tensors[self.prefix + name] = (self.rng.randint(-1, 2, shape) * step).astype(np.float32)

    def uniform(self, name: str, *shape: int, low: float = 0.5, high: float = 1.5) -> None:
        values = np.round(self.rng.uniform(low, high, shape) * 64) / 64
        self.tensors[self.prefix + name] = values.astype(np.float32)

    def mlp(self, stem: str, names: tuple[str, str, str], width: int, inner: int) -> None:
        """The gate and the value are large enough to meet SiTU's caps."""
        gate, up, down = (f"{stem}.{name}.weight" for name in names)
        self.matrix(gate, inner, width, gain=2)
        self.matrix(up, inner, width, gain=2)
        self.matrix(down, width, inner, gain=0.5)


def kimi_k3_config() -> Config:
    text = {
        "model_type": "kimi_linear",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 4096,
        "hidden_size": WIDTH,
        "num_hidden_layers": 5,
        "attn_res_block_size": 2,
        "rms_norm_eps": 1e-6,
        "hidden_act": "situ",
        "activation_situ_beta": 2.0,
        "activation_situ_linear_beta": 3.0,
        "intermediate_size": 96,
        "first_k_dense_replace": 1,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "linear_attn_config": {
            "kda_layers": [1, 2, 4],
            "full_attn_layers": [3, 5],
            "num_heads": 3,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "num_experts": EXPERTS,
        "num_experts_per_token": TOP_K,
        "num_shared_experts": 2,
        "moe_intermediate_size": EXPERT_WIDTH,
        "routed_expert_hidden_size": 32,
        "latent_moe_use_norm": True,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "routed_scaling_factor": 1.5,
        "tie_word_embeddings": False,
    }
    return {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "text_config": text}


def add_delta_attention(weights: Weights, stem: str, config: Config) -> None:
    linear = config["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]
    for part in "qkv":
        weights.matrix(f"{stem}.{part}_proj.weight", heads * size, WIDTH)
        weights.matrix(f"{stem}.{part}_conv1d.weight", heads * size, 1, linear["short_conv_kernel_size"])
    weights.matrix(f"{stem}.f_a_proj.weight", size, WIDTH)
    weights.matrix(f"{stem}.f_b_proj.weight", heads * size, size)
    weights.matrix(f"{stem}.b_proj.weight", heads, WIDTH)
    weights.uniform(f"{stem}.A_log", size, low=-1, high=0.5)  # As published, it is longer than the heads.
    weights.uniform(f"{stem}.dt_bias", heads * size, low=-6, high=0)
    weights.uniform(f"{stem}.o_norm.weight", size)
    weights.matrix(f"{stem}.g_proj.weight", heads * size, WIDTH)
    weights.matrix(f"{stem}.o_proj.weight", WIDTH, heads * size)


def add_latent_attention(weights: Weights, stem: str, config: Config) -> None:
    heads, rank, latent = config["num_attention_heads"], config["q_lora_rank"], config["kv_lora_rank"]
    plain, shared, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    weights.matrix(f"{stem}.q_a_proj.weight", rank, WIDTH)
    weights.uniform(f"{stem}.q_a_layernorm.weight", rank)
    weights.matrix(f"{stem}.q_b_proj.weight", heads * (plain + shared), rank)
    weights.matrix(f"{stem}.kv_a_proj_with_mqa.weight", latent + shared, WIDTH)
    weights.uniform(f"{stem}.kv_a_layernorm.weight", latent)
    weights.matrix(f"{stem}.kv_b_proj.weight", heads * (plain + value), latent)
    weights.matrix(f"{stem}.g_proj.weight", heads * value, WIDTH)
    weights.matrix(f"{stem}.o_proj.weight", WIDTH, heads * value, gain=2)


def add_latent_experts(weights: Weights, stem: str, config: Config) -> None:
    latent = config["routed_expert_hidden_size"]
    weights.matrix(f"{stem}.gate.weight", EXPERTS, WIDTH)
    weights.uniform(f"{stem}.gate.e_score_correction_bias", EXPERTS, low=-0.15, high=0.15)
    weights.matrix(f"{stem}.routed_expert_down_proj.weight", latent, WIDTH)
    weights.uniform(f"{stem}.routed_expert_norm.weight", latent)
    weights.matrix(f"{stem}.routed_expert_up_proj.weight", WIDTH, latent, gain=0.5)
    for expert in range(EXPERTS):
        weights.mlp(f"{stem}.experts.{expert}", ("w1", "w3", "w2"), latent, EXPERT_WIDTH)


def kimi_k3_tensors(config: Config, seed: int) -> dict[str, Any]:
    weights = Weights(seed, "language_model.")
    projections = ("gate_proj", "up_proj", "down_proj")

    def add_reader(mix: str, norm: str) -> None:
        weights.matrix(f"{mix}_res_proj.weight", 1, WIDTH)
        weights.uniform(f"{mix}_res_norm.weight", WIDTH)
        weights.uniform(f"{norm}.weight", WIDTH)

    weights.matrix("model.embed_tokens.weight", VOCABULARY, WIDTH, gain=8)
    weights.matrix("lm_head.weight", VOCABULARY, WIDTH, gain=1.6)
    add_reader("model.output_attn", "model.norm")
    for layer in range(config["num_hidden_layers"]):
        stem = f"model.layers.{layer}"
        add_reader(f"{stem}.self_attention", f"{stem}.input_layernorm")
        add_reader(f"{stem}.mlp", f"{stem}.post_attention_layernorm")
        is_linear = layer + 1 in config["linear_attn_config"]["kda_layers"]
        (add_delta_attention if is_linear else add_latent_attention)(weights, f"{stem}.self_attn", config)
        if layer < config["first_k_dense_replace"]:
            weights.mlp(f"{stem}.mlp", projections, WIDTH, config["intermediate_size"])
            continue
        add_latent_experts(weights, f"{stem}.block_sparse_moe", config)
        shared_width = config["num_shared_experts"] * EXPERT_WIDTH
        weights.mlp(f"{stem}.block_sparse_moe.shared_experts", projections, WIDTH, shared_width)
    return weights.tensors


def inkling_config(looped: bool) -> Config:
    """The limits, the extent and the start of the growth are small, so that 96 tokens meet them all."""
    name = "inkling2_loop" if looped else "inkling2"
    text: Config = {
        "model_type": f"{name}_text",
        "vocab_size": PADDED_VOCABULARY,
        "unpadded_vocab_size": VOCABULARY,
        "model_max_length": 4096,
        "hidden_size": WIDTH,
        "num_hidden_layers": 7 if looped else 4,
        "local_layer_ids": [0, 2, 4, 5] if looped else [1, 3],
        "n_layers_per_attn_res_block": 2 if looped else 3,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "swa_num_attention_heads": 3,
        "swa_num_key_value_heads": 1,
        "swa_head_dim": 32,
        "sliding_window_size": 19,
        "d_rel": 8,
        "rel_extent": 41,
        "log_scaling_n_floor": 24,
        "log_scaling_alpha": 0.3,
        "qk_l2_clip_threshold": 5.0,
        "rel_l2_clip_threshold": 2.5,
        "sconv_kernel_size": 4,
        "intermediate_size": EXPERT_WIDTH,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        # Through the 15 runs of a looped model, louder experts would turn any rounding into other routes.
        "route_scale": 0.5 if looped else 2.0,
        "mlp_gate_softcap": 2.0,
        "mlp_up_softcap": 3.0,
        "final_logit_softcapping": 8.0,
    }
    if looped:
        text["loop_config"] = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 8, "is_varloop": False}
    architecture = "Inkling2LoopForConditionalGeneration" if looped else "Inkling2ForConditionalGeneration"
    return {"architectures": [architecture], "model_type": name, "text_config": text}


def add_relative_attention(weights: Weights, stem: str, config: Config, slides: bool) -> None:
    kind = "swa_" if slides else ""
    heads, kv_heads, size = (config[kind + key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    features, taps = config["d_rel"], config["sconv_kernel_size"]
    for name, rows in ("wq_du", size), ("gate_attn", size), ("wr_du", features), ("attn_sink_proj", 1):
        weights.matrix(f"{stem}.{name}.weight", heads * rows, WIDTH)
    weights.matrix(f"{stem}.wo_ud.weight", WIDTH, heads * size, gain=3)
    weights.uniform(f"{stem}.q_l2_clip.scale", heads, size)
    weights.uniform(f"{stem}.rel_l2_clip.scale", heads, features)
    extent = config["sliding_window_size" if slides else "rel_extent"]
    weights.uniform(f"{stem}.rel_logits_proj.proj", features, extent, low=-0.6, high=0.6)
    for part in "kv":
        weights.matrix(f"{stem}.w{part}_dv.weight", kv_heads * size, WIDTH, gain=1.5)
        if slides:
            weights.matrix(f"{stem}.{part}_sconv.weight", kv_heads * size, 1, taps)
        else:
            weights.uniform(f"{stem}.{part}_sconv.static_w", taps, kv_heads * size, low=-0.8, high=0.8)
            weights.matrix(f"{stem}.{part}_sconv.weight_proj", kv_heads * taps, WIDTH, gain=0.5)


def add_loop(weights: Weights, loop: Config) -> None:
    core, rank = range(loop["core_start"], loop["core_end"]), loop["gate_rank"]
    for name in "queries", "kv_queries":
        weights.matrix(f"middle_cycle_cross_pass_{name}", 2 * len(core), WIDTH, gain=8)
    for layer in core:
        for part in "attn", "k", "v", "mlp":
            stem = f"layers.{layer}.controllers.{part}"
            weights.matrix(f"{stem}.down_weight", rank, 2 * WIDTH)
            weights.matrix(f"{stem}.gain_weight", WIDTH, rank, gain=0.5)
            weights.matrix(f"{stem}.forget_weight", WIDTH, rank, gain=0.5)


def inkling_tensors(config: Config, seed: int) -> dict[str, Any]:
    weights = Weights(seed, "model.llm.")
    weights.matrix("embed.weight", PADDED_VOCABULARY, WIDTH, gain=8)
    weights.matrix("unembed.weight", PADDED_VOCABULARY, WIDTH, gain=1.6)
    weights.uniform("embed_norm.weight", WIDTH)
    weights.uniform("norm.weight", WIDTH)
    weights.matrix("attn_res.output_query", WIDTH, gain=8)
    for layer in range(config["num_hidden_layers"]):
        stem = f"layers.{layer}"
        slides = layer in config["local_layer_ids"]
        if layer > 0:
            weights.matrix(f"attn_res.attn_queries.{layer - 1}", *([] if slides else [3]), WIDTH, gain=8)
        weights.matrix(f"attn_res.mlp_queries.{layer}", WIDTH, gain=8)
        for norm in ["attn", "mlp"] if slides else ["q_input", "k_input", "v_input", "mlp"]:
            weights.uniform(f"{stem}.{norm}_norm.weight", WIDTH)
        add_relative_attention(weights, f"{stem}.attn", config, slides)
        for part in "attn", "mlp":
            weights.matrix(f"{stem}.{part}_sconv.weight", WIDTH, 1, config["sconv_kernel_size"])
        weights.matrix(f"{stem}.mlp.gate.weight", EXPERTS, WIDTH)
        weights.uniform(f"{stem}.mlp.gate.bias", EXPERTS, low=-0.15, high=0.15)
        weights.matrix(f"{stem}.mlp.experts.w13_weight", EXPERTS, 2 * EXPERT_WIDTH, WIDTH, gain=2)
        weights.matrix(f"{stem}.mlp.experts.w2_weight", EXPERTS, WIDTH, EXPERT_WIDTH, gain=0.5)
    if "loop_config" in config:
        add_loop(weights, config["loop_config"])
    return weights.tensors


def write_checkpoint(family: str, folder: Path, seed: int = 0, changes: Config | None = None) -> Path:
    config = kimi_k3_config() if family == "kimi_k3" else inkling_config(looped=family == "inkling2_loop")
    config["text_config"] |= changes or {}
    tensors = (kimi_k3_tensors if family == "kimi_k3" else inkling_tensors)(config["text_config"], seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "model.safetensors")
    return folder


def reference(family: str, source: Path, seed: int = 0, changes: Config | None = None) -> tuple[list[int], Any]:
    """Returns some tokens, and llama.cpp's logits for them."""
    from converted_gguf import Converter
    from spark_model import llama_cpp_logits

    tokens = np.random.RandomState(seed).randint(3, VOCABULARY, TOKENS).tolist()
    # Without a tokenizer llama.cpp refuses padding, so here the padding counts as tokens, whose logits are dropped.
    size = VOCABULARY if family == "kimi_k3" else PADDED_VOCABULARY
    with tempfile.TemporaryDirectory() as temporary:
        checkpoint = write_checkpoint(family, Path(temporary), seed, (changes or {}) | {"unpadded_vocab_size": size})
        model = Converter(source).convert(checkpoint, checkpoint / "model.gguf")
        return tokens, llama_cpp_logits(model, tokens, size)[:, :VOCABULARY]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    source = parser.parse_args().source
    for family in FAMILIES:
        folder = write_checkpoint(family, Path(__file__).resolve().parents[1] / "data/models" / family)
        weights = folder / "model.safetensors"
        (folder / "model.safetensors.bz2").write_bytes(bz2.compress(weights.read_bytes()))
        weights.unlink()
        tokens, logits = reference(family, source)
        (folder / "reference.json").write_text(json.dumps(tokens) + "\n")
        logits.astype("<f4").tofile(folder / "reference.f32")


if __name__ == "__main__":
    main()
