"""Writes a checkpoint of one of the families with plain attention as a GGUF, without importing torch."""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf_output import finish
from safetensors.numpy import load_file

Config = dict[str, Any]
Tensors = dict[str, Any]

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "olmoe": "olmoe",
    "granitemoe": "granitemoe",
}
# By GGUF key, the keys of config.json that may hold its value.
COUNTS = {
    "vocab_size": ["vocab_size"],
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "rope.dimension_count": ["head_dim"],
    "expert_count": ["num_experts", "num_local_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
}
FACTORS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
TENSORS_IN_A_PART = 10


def stack_experts(source: Tensors, count: int) -> Tensors:
    """Gives each projection of a layer's experts one tensor, under a name that the gguf package knows."""
    stacked = {}
    for name, tensor in source.items():
        if ".experts.0." in name:
            experts = [source[name.replace(".experts.0.", f".experts.{expert}.")] for expert in range(count)]
            stacked[name.replace(".experts.0.", ".experts.")] = np.stack(experts)
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                stacked[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")] = half
        elif ".experts." not in name:
            stacked[name] = tensor
    return stacked


def pair_rotated_rows(tensor: Any, head_size: int) -> Any:
    """RoPE turns value i of a head with value i + head_size / 2. A GGUF of Llama keeps the two side by side."""
    return tensor.reshape(-1, 2, head_size // 2, tensor.shape[-1]).swapaxes(1, 2).reshape(tensor.shape)


def llama3_divisors(rope: Config, head_size: int) -> Any:
    """Returns what Llama 3 divides each of RoPE's frequencies by."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (unscaled_share + (1 - unscaled_share) / rope["factor"])).astype(np.float32)


def gguf_tensors(source: Tensors, config: Config) -> Tensors:
    architecture = ARCHITECTURES[config["model_type"]]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    experts: int = config.get("num_experts") or config.get("num_local_experts", 0)
    tensors = {}
    for name, tensor in stack_experts(source, experts).items():
        for ending, projection in MIXTRAL_PROJECTIONS.items():
            name = name.replace(f"block_sparse_moe.experts.{ending}", f"mlp.experts.{projection}")
        if architecture in ("llama", "granitemoe") and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = pair_rotated_rows(tensor, config["head_dim"])
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    if config["rope_parameters"]["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = llama3_divisors(config["rope_parameters"], config["head_dim"])
    return tensors


def exact_blocks(tensor: Any, kind: Type) -> Any:
    """Stores a coarse matrix, which is -4...4 times a power of two, without loss. Its recorded logits stay valid."""
    step = np.abs(tensor[tensor != 0]).min()
    levels = (tensor / step).astype(np.int8).reshape(-1, gguf.GGML_QUANT_SIZES[kind][0])
    count = len(levels)
    scale: Any = np.full((count, 1), step, "<f2").view(np.uint8)
    if kind == Type.Q8_0:
        fields = [scale, levels.view(np.uint8)]
    elif kind == Type.Q4_0:
        codes = (levels + 8).astype(np.uint8)
        fields = [scale, codes[:, :16] | codes[:, 16:] << 4]
    elif kind == Type.Q4_K:
        # Each of the eight groups has the scale 1 and the minimum 4, in six bits each.
        groups = np.tile(np.array([1] * 4 + [4] * 4 + [0x41] * 4, np.uint8), (count, 1))
        codes = (levels + 4).astype(np.uint8).reshape(count, 4, 2, 32)
        fields = [scale, scale, groups, codes[:, :, 0] | codes[:, :, 1] << 4]
    else:
        codes = (levels + 32).astype(np.uint8).reshape(count, 2, 4, 32)
        low_bits = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
        high_bits = np.bitwise_or.reduce([codes[:, :, quarter] >> 4 << 2 * quarter for quarter in range(4)])
        fields = [low_bits, high_bits, np.ones((count, 16), np.uint8), scale]
    blocks = np.hstack([field.reshape(count, -1) for field in fields]).reshape(*tensor.shape[:-1], -1)
    assert np.array_equal(gguf.dequantize(blocks, kind), tensor)
    return blocks


def mixed_type(name: str, tensor: Any) -> Type:
    """Mixes types as published files do, so that the first layer's experts are smaller than the others'."""
    if tensor.ndim == 1 or "ffn_gate_inp" in name:
        return Type.F32
    first_layer = name.startswith("blk.0.")
    if tensor.shape[-1] % 256 == 0:
        return Type.Q4_K if first_layer else Type.Q6_K
    return Type.Q4_0 if first_layer else Type.Q8_0


def convert(checkpoint: Path, out: Path, quantised: bool = False) -> None:
    """Writes float32, or if `quantised` a mix of types in several parts, which are named after `out`."""
    config = json.loads((checkpoint / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(out, architecture, split_max_tensors=TENSORS_IN_A_PART if quantised else 0)
    for key, names in COUNTS.items():
        if present := [config[name] for name in names if name in config]:
            writer.add_uint32(f"{architecture}.{key}", present[0])
    for key, name in FACTORS.items():
        if name in config:
            writer.add_float32(f"{architecture}.{key}", config[name])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_tokenizer_model("none")
    for name, tensor in gguf_tensors(load_file(checkpoint / "model.safetensors"), config).items():
        kind = mixed_type(name, tensor) if quantised else Type.F32
        if kind == Type.F32:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
        else:
            writer.add_tensor(name, exact_blocks(tensor, kind), raw_dtype=kind)
    finish(writer)
