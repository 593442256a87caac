#!/usr/bin/env python3
"""Copy a tiny_model.py directory, respelling tensor names and config keys as the real checkpoints do.

Values stay float32 and the reference files stay valid.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

import sparse_families
import torch
from safetensors.torch import load_file, save_file

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

WRAPPED = {"gemma4_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"}
KEEPS_ROPE_PARAMETERS = WRAPPED | {"glm_moe_dsa", "muse_glimmer", "nemotron_h", *sparse_families.VISION_TOWERS}
RENAMES = {
    "deepseek_v4": [
        (r"^model\.", ""),
        (r"^embed_tokens", "embed"),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ],
    "minimax_m3_vl": [(r"block_sparse_moe\.(\w+_proj)", r"mlp.\1")],
    "kimi_linear": [(r"block_sparse_moe\.(\w+_proj)", r"mlp.\1")],
    **{kind: [(r"^model\.", "model.language_model.")] for kind in WRAPPED},
}
ABSENT_KEYS = {
    "mixtral": "head_dim",
    "qwen2_moe": "head_dim layer_types qkv_bias",
    "olmoe": "head_dim",
    "granitemoe": "head_dim",
    "granitemoehybrid": "head_dim time_step_limit",
    "deepseek_v2": "head_dim qk_head_dim",
    "deepseek_v3": "head_dim qk_head_dim rope_interleave",
    "minimax_m2": "partial_rotary_factor",
    "qwen3_next": "layer_types",
    "qwen3_5_moe_text": "partial_rotary_factor",
    "qwen4_exp_text": "seed norm_topk_prob number_of_conv_states",
    "kimi_linear": "layer_types mlp_layer_types linear_head_dim linear_num_heads linear_conv_kernel_dim qk_head_dim",
    "deepseek_v4": "layer_types mlp_layer_types compress_rates partial_rotary_factor",
    "glm_moe_dsa": "layer_types",
    "deepseek_v32": "head_dim qk_head_dim layer_types mlp_layer_types",
}


def respell_config(config: Config) -> Config:
    kind = config["model_type"]
    if kind == "deepseek_v4":
        config["compress_ratios"] = [config["compress_rates"].get(name, 0) for name in config["layer_types"]]
        config["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
        config["rope_parameters"] = config["rope_parameters"]["compress"] | {"rope_theta": config["rope_theta"]}
        del config["rope_parameters"]["attention_factor"]
    elif kind == "minimax_m3_vl":
        sparse_families.respell_minimax_m3(config["text_config"])
    elif kind == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in name else "attention" for name in config["layer_types"]]
    elif kind == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[name] for name in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    elif kind == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    elif kind == "kimi_linear":
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]  # present, but never used
    elif kind == "qwen4_exp_text":
        config["layer_types"] = [name.replace("qwen_sparse", "full") for name in config["layer_types"]]
    elif kind == "mimo_v2_flash":
        config["hybrid_layer_pattern"] = [int(name == "sliding_attention") for name in config.pop("layer_types")]
        config["moe_layer_freq"] = [int(name == "sparse") for name in config.pop("mlp_layer_types")]
        config["layernorm_epsilon"] = config.pop("rms_norm_eps")
        config["swa_rope_theta"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
        config["rope_parameters"] = config["rope_parameters"]["full_attention"]
        config |= {f"swa_{key}": config[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")}
        config |= {"swa_num_key_value_heads": 2 * config["num_key_value_heads"], "topk_method": "noaux_tc"}
    elif kind == "gemma4_text":
        full = next(iter(config.pop("per_layer_config").values()))
        config["global_head_dim"] = full["head_dim"]
        config["num_global_key_value_heads"] = full.get("num_key_value_heads", config["num_key_value_heads"])
    if kind not in KEEPS_ROPE_PARAMETERS:
        rope = config.pop("rope_parameters")
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if kind.startswith("deepseek"):
            rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    for key in ABSENT_KEYS.get(kind, "").split():
        del config[key]
    if kind not in WRAPPED:
        return config
    architecture = config.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    return dict(
        architectures=[architecture],
        model_type=kind.removesuffix("_text"),
        tie_word_embeddings=config["tie_word_embeddings"],
        text_config=config,
    )


def fuse_experts(tensors: Tensors, count: int) -> None:
    suffix = ".0.down_proj.weight"
    for stem in [name.removesuffix(suffix) for name in tensors if name.endswith(".experts" + suffix)]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.{e}.{part}_proj.weight") for e in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], dim=1), f"{stem}.down_proj": down}


def respell(source: Path, out: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    for pattern, replacement in RENAMES.get(config["model_type"], []):
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    if config["model_type"] in WRAPPED and "num_experts" in config:
        fuse_experts(tensors, config["num_experts"])
    out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(respell_config(config), indent=2) + "\n")
    for reference in source.glob("reference.*"):
        shutil.copyfile(reference, out / reference.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("outdir", type=Path)
    args = parser.parse_args()
    respell(args.source, args.outdir)
