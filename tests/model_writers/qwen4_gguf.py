#!/usr/bin/env python3
"""Write a qwen4_exp folder from tiny_model.py as a float32 GGUF, in the layout that llama.cpp reads."""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_output import finish
from safetensors.numpy import load_file

Config = dict[str, Any]
Tensors = dict[str, np.ndarray]

MIXER = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    **{f"output_hc_{part}": f"model.hyper_connection_mixer.{name}" for part, name in MIXER.items()},
}
LAYER_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"hc_attn_{part}": f"attn_hyper_connection.{name}" for part, name in MIXER.items()},
    **{f"hc_ffn_{part}": f"mlp_hyper_connection.{name}" for part, name in MIXER.items()},
}
COUNTS = {
    "vocab_size": "vocab_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "full_attention_interval": "full_attention_interval",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}


def rename(source: Tensors, names: dict[str, str], prefix: str = "") -> Tensors:
    found = {new: source.get(f"{prefix}{old}.weight") for new, old in names.items()}
    return {
        f"{name}.weight": tensor.squeeze() + ("norm" in name and name != "ssm_norm")
        for name, tensor in found.items()
        if tensor is not None
    }


def tile_value_heads(layer: Tensors, config: Config) -> None:
    """Value head j comes to use key head j mod key heads."""
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    order = np.arange(heads).reshape(config["linear_num_key_heads"], -1).T.ravel()
    values = (order[:, None] * size + np.arange(size)).ravel()
    for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
        layer[name] = layer[name][order]
    for name in ("attn_qkv.weight", "ssm_conv1d.weight", "attn_gate.weight"):
        layer[name][-len(values) :] = layer[name][-len(values) :][values]
    layer["ssm_out.weight"] = layer["ssm_out.weight"][:, values]


def convert_layer(source: Tensors, config: Config, number: int) -> Tensors:
    prefix = f"model.layers.{number}."
    layer = rename(source, LAYER_NAMES, prefix)
    for part in ("gate", "up", "down"):
        experts = [source[f"{prefix}mlp.experts.{e}.{part}_proj.weight"] for e in range(config["num_experts"])]
        layer[f"ffn_{part}_exps.weight"] = np.stack(experts)
    if config["layer_types"][number] == "linear_attention":
        layer["ssm_a"] = -np.exp(source[prefix + "linear_attn.A_log"])
        layer["ssm_dt.bias"] = source[prefix + "linear_attn.dt_bias"]
        tile_value_heads(layer, config)
    else:
        both = source[prefix + "self_attn.indexer.index_qk_proj.weight"]
        layer["indexer.q_proj.weight"], layer["indexer.k_proj.weight"] = np.split(both, [-config["indexer_head_dim"]])
    return {f"blk.{number}.{name}": tensor for name, tensor in layer.items()}


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = config["rope_parameters"]
    for key, name in COUNTS.items():
        writer.add_uint32(f"qwen4exp.{key}", config[name])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    ratios = [0 if kind == "linear_attention" else config["indexer_compress_ratio"] for kind in config["layer_types"]]
    writer.add_array("qwen4exp.attention.compress_ratios", ratios)
    writer.add_tokenizer_model("none")


def add_ngram_table(writer: gguf.GGUFWriter, source: Tensors, config: Config) -> None:
    (layer,) = (number - 1 for number in config["ple_layer_ids"])
    prefix = f"model.layers.{layer}.ple.ple_embedding."
    shards = [source[f"{prefix}ngram_embedding.shard_{i}.weight"] for i in range(config["split_ngram_parts"])]
    writer.add_tensor("per_layer_token_embd.weight", np.concatenate(shards))
    writer.add_array("qwen4exp.ple.layers", [layer])
    writer.add_uint32("qwen4exp.embedding_length_per_layer_input", shards[0].shape[1])
    for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes"):
        values = source[prefix + key.replace("head_", "ngram_heads_")].tolist()
        writer.add_key_value(f"qwen4exp.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)


def convert(folder: Path, out: Path) -> None:
    config, source = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    tensors = rename(source, OUTER_NAMES)
    for number in range(config["num_hidden_layers"]):
        tensors |= convert_layer(source, config, number)
    writer = gguf.GGUFWriter(out, "qwen4exp")
    describe(writer, config)
    add_ngram_table(writer, source, config)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    finish(writer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    convert(args.folder, args.output)
