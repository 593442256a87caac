#!/usr/bin/env python3
"""Write a GGUF with the first layers of Qwen3.5-35B-A3B, Kimi Linear 48B-A3B or Granite 4 H Tiny, in Q4_K_M's types.

The weights are random, so routing is uniform: time it only with every expert resident. The vocabulary shrinks
with the layers, so that the output head keeps its share of the work. Like a replay model it continues "<t>" with
"<t+1>", so compare.py can run it:

    recurrent_model.py qwen35moe model.gguf && compare.py model.gguf --memory resident --llama

Needs numpy, gguf and zstandard.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from replay_model import (
    BLOCK,
    EMBEDDING_STD,
    FIRST_TOKEN,
    MAX_TOKENS,
    add_vocabulary,
    dequantize,
    q6_codes,
    random_blocks,
)

EXPERTS, TOP_K, TAPS = 256, 8, 4
HEADS, HEAD_SIZE = 32, 128  # of the recurrent layers
INNER = HEADS * HEAD_SIZE
PERIOD = 4  # every fourth layer has attention

Settings = dict[str, int | float | list[int]]


class Model:
    """What the families share. A tensor's data is made only when it is written."""

    hidden: int
    real_layers: int
    real_vocabulary: int
    expert_width: int

    def __init__(self, layers: int) -> None:
        self.layers = layers
        self.vocabulary = max(self.real_vocabulary * layers // self.real_layers // BLOCK, 8) * BLOCK
        self.rng = np.random.Generator(np.random.SFC64(1))
        self.tensors: list[tuple[str, Type, tuple[int, ...], Callable[[], np.ndarray]]] = []
        self.prefix = ""

    def settings(self) -> Settings:
        raise NotImplementedError

    def add_layer(self, layer: int) -> None:
        raise NotImplementedError

    def add_floats(self, name: str, shape: tuple[int, ...], low: float, high: float) -> None:
        self.tensors.append(
            (self.prefix + name, Type.F32, shape, lambda: self.rng.uniform(low, high, shape).astype(np.float32))
        )

    def add_norm(self, name: str, width: int) -> None:
        self.add_floats(name + ".weight", (width,), 1, 1)

    def add_matrix(self, name: str, *shape: int, kind: Type = Type.Q4_K) -> None:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if columns % BLOCK:
            kind = Type.Q5_0

        def make() -> np.ndarray:
            if kind == Type.Q5_0:
                return gguf.quantize(self.rng.standard_normal((rows, columns), np.float32) * columns**-0.5, kind)
            return random_blocks(self.rng, kind, rows, columns, columns**-0.5)

        self.tensors.append((f"{self.prefix}{name}.weight", kind, shape, make))

    def add_mlp(self, suffix: str, width: int, down: Type, *stack: int) -> None:
        self.add_matrix("ffn_gate" + suffix, *stack, width, self.hidden)
        self.add_matrix("ffn_up" + suffix, *stack, width, self.hidden)
        self.add_matrix("ffn_down" + suffix, *stack, self.hidden, width, kind=down)

    def add_experts(self, layer: int) -> None:
        down = Type.Q6_K if layer % 2 == 0 else Type.Q4_K  # as in half of Q4_K_M's layers
        self.add_floats("ffn_gate_inp.weight", (EXPERTS, self.hidden), -0.04, 0.04)
        self.add_mlp("_exps", self.expert_width, down, EXPERTS)
        self.add_mlp("_shexp", self.expert_width, down)

    def add_ends(self) -> None:
        """The embedding outweighs all that the layers add, and a token's row in the head is the one before it."""
        script, shape = slice(FIRST_TOKEN, FIRST_TOKEN + MAX_TOKENS), (self.vocabulary, self.hidden)
        embedding = random_blocks(self.rng, Type.Q4_K, *shape, EMBEDDING_STD)
        head = random_blocks(self.rng, Type.Q6_K, *shape, 0.012)
        head[script, :, :192] = q6_codes(np.roll(dequantize(embedding[script], Type.Q4_K), 1, axis=0))
        self.tensors.append(("token_embd.weight", Type.Q4_K, shape, lambda: embedding))
        self.tensors.append(("output.weight", Type.Q6_K, shape, lambda: head))
        self.add_norm("output_norm", self.hidden)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        common: Settings = {
            "block_count": self.layers,
            "context_length": 262144,
            "embedding_length": self.hidden,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.dimension_count": 64,
            "expert_count": EXPERTS,
            "expert_used_count": TOP_K,
            "expert_feed_forward_length": self.expert_width,
            "ssm.conv_kernel": TAPS,
        }
        for key, value in (common | self.settings()).items():
            if isinstance(value, list):
                writer.add_array(f"{writer.arch}.{key}", value)
            elif isinstance(value, bool):
                writer.add_bool(f"{writer.arch}.{key}", value)
            elif isinstance(value, float):
                writer.add_float32(f"{writer.arch}.{key}", value)
            else:
                writer.add_uint32(f"{writer.arch}.{key}", value)
        add_vocabulary(writer, MAX_TOKENS, self.vocabulary)

    def add_layers(self) -> None:
        for layer in range(self.layers):
            self.prefix = f"blk.{layer}."
            self.add_norm("attn_norm", self.hidden)
            self.add_layer(layer)

    def write_header(self, writer: gguf.GGUFWriter) -> None:
        self.describe(writer)
        for name, kind, shape, _ in self.tensors:
            byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def write(self, path: Path, architecture: str) -> None:
        self.add_ends()
        self.add_layers()
        writer = gguf.GGUFWriter(path, architecture)
        self.write_header(writer)
        for *_, make in self.tensors:
            writer.write_tensor_data(np.ascontiguousarray(make()))
        writer.close()


class Qwen35(Model):
    hidden, real_layers, real_vocabulary, expert_width = 2048, 40, 248320, 512

    def settings(self) -> Settings:
        return {
            "attention.head_count": 16,
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": 1e7,
            "expert_shared_feed_forward_length": self.expert_width,
            "ssm.state_size": HEAD_SIZE,
            "ssm.group_count": HEADS // 2,
            "ssm.time_step_rank": HEADS,
            "ssm.inner_size": INNER,
            "full_attention_interval": PERIOD,
        }

    def add_attention(self) -> None:
        self.add_matrix("attn_q", 2 * 16 * 256, self.hidden)
        self.add_matrix("attn_k", 2 * 256, self.hidden)
        self.add_matrix("attn_v", 2 * 256, self.hidden, kind=Type.Q6_K)
        self.add_matrix("attn_output", self.hidden, 16 * 256)
        self.add_norm("attn_q_norm", 256)
        self.add_norm("attn_k_norm", 256)

    def add_delta_net(self) -> None:
        self.add_matrix("attn_qkv", 2 * INNER, self.hidden, kind=Type.Q6_K)
        self.add_matrix("attn_gate", INNER, self.hidden)
        self.add_matrix("ssm_alpha", HEADS, self.hidden)
        self.add_matrix("ssm_beta", HEADS, self.hidden)
        self.add_matrix("ssm_out", self.hidden, INNER)
        self.add_floats("ssm_conv1d.weight", (2 * INNER, TAPS), -1, 1)
        self.add_floats("ssm_a", (HEADS,), -2, -0.05)
        self.add_floats("ssm_dt.bias", (HEADS,), -3, 0.5)
        self.add_norm("ssm_norm", HEAD_SIZE)

    def add_layer(self, layer: int) -> None:
        (self.add_delta_net if (layer + 1) % PERIOD else self.add_attention)()
        self.add_norm("post_attention_norm", self.hidden)
        self.add_floats("ffn_gate_inp_shexp.weight", (self.hidden,), -0.04, 0.04)
        self.add_experts(layer)


class KimiLinear(Model):
    hidden, real_layers, real_vocabulary, expert_width = 2304, 27, 163840, 1024
    latent, dense_width = 512, 9216

    def settings(self) -> Settings:
        return {
            "feed_forward_length": self.dense_width,
            "attention.head_count": HEADS,
            "attention.head_count_kv": [int((layer + 1) % PERIOD == 0) for layer in range(self.layers)],
            "attention.key_length": self.latent + 64,
            "attention.value_length": self.latent,
            "attention.key_length_mla": HEAD_SIZE + 64,
            "attention.value_length_mla": HEAD_SIZE,
            "attention.kv_lora_rank": self.latent,
            "kda.head_dim": HEAD_SIZE,
            "leading_dense_block_count": 1,
            "expert_shared_count": 1,
            "expert_gating_func": 2,
            "expert_weights_scale": 2.446,
        }

    def add_attention(self) -> None:
        self.add_matrix("attn_q", HEADS * (HEAD_SIZE + 64), self.hidden)
        self.add_matrix("attn_kv_a_mqa", self.latent + 64, self.hidden)
        self.add_norm("attn_kv_a_norm", self.latent)
        self.add_matrix("attn_k_b", HEADS, self.latent, HEAD_SIZE)
        self.add_matrix("attn_v_b", HEADS, HEAD_SIZE, self.latent)

    def add_delta_attention(self) -> None:
        for part in "qkv":
            self.add_matrix(f"attn_{part}", INNER, self.hidden, kind=Type.Q6_K if part == "v" else Type.Q4_K)
            self.add_floats(f"ssm_conv1d_{part}.weight", (1, INNER, 1, TAPS), -1, 1)
        for gate in "fg":
            self.add_matrix(f"ssm_{gate}_a", HEAD_SIZE, self.hidden)
            self.add_matrix(f"ssm_{gate}_b", INNER, HEAD_SIZE)
        self.add_matrix("ssm_beta", HEADS, self.hidden)
        self.add_floats("ssm_a", (1, 1, HEADS, 1), -2, -0.05)
        self.add_floats("ssm_dt.bias", (INNER,), -3, 0.5)
        self.add_norm("ssm_norm", HEAD_SIZE)

    def add_layer(self, layer: int) -> None:
        (self.add_delta_attention if (layer + 1) % PERIOD else self.add_attention)()
        self.add_matrix("attn_output", self.hidden, INNER)
        self.add_norm("ffn_norm", self.hidden)
        if layer == 0:
            self.add_mlp("", self.dense_width, Type.Q6_K)
        else:
            self.add_floats("exp_probs_b.bias", (EXPERTS,), -0.01, 0.01)
            self.add_experts(layer)


class GraniteHybrid(Model):
    hidden, real_layers, real_vocabulary, expert_width = 1536, 40, 100352, 512
    experts, shared_width, heads, inner = 64, 1024, 48, 3072  # the last two are Mamba-2's
    attention_period, first_attention = 10, 5

    def has_attention(self, layer: int) -> bool:
        return layer % self.attention_period == self.first_attention

    def settings(self) -> Settings:
        return {
            "feed_forward_length": self.expert_width,
            "attention.head_count": 12,
            "attention.head_count_kv": [4 if self.has_attention(layer) else 0 for layer in range(self.layers)],
            "rope.dimension_count": HEAD_SIZE,
            "rope.scaling.finetuned": False,
            "expert_count": self.experts,
            "expert_used_count": 6,
            "expert_shared_feed_forward_length": self.shared_width,
            "ssm.state_size": HEAD_SIZE,
            "ssm.group_count": 1,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.inner,
        }

    def add_attention(self) -> None:
        self.add_matrix("attn_q", self.hidden, self.hidden)
        self.add_matrix("attn_k", 4 * HEAD_SIZE, self.hidden)
        self.add_matrix("attn_v", 4 * HEAD_SIZE, self.hidden, kind=Type.Q6_K)
        self.add_matrix("attn_output", self.hidden, self.hidden)

    def add_mamba(self) -> None:
        channels = self.inner + 2 * HEAD_SIZE
        self.add_matrix("ssm_in", self.inner + channels + self.heads, self.hidden)
        self.add_matrix("ssm_out", self.hidden, self.inner)
        self.add_floats("ssm_conv1d.weight", (channels, TAPS), -1, 1)
        self.add_floats("ssm_conv1d.bias", (channels,), -0.5, 0.5)
        self.add_floats("ssm_a", (self.heads, 1), -2, -0.05)
        self.add_floats("ssm_d", (self.heads, 1), 0.5, 1.5)
        self.add_floats("ssm_dt.bias", (self.heads,), -3, 0.5)
        self.add_norm("ssm_norm", self.inner)

    def add_layer(self, layer: int) -> None:
        (self.add_attention if self.has_attention(layer) else self.add_mamba)()
        down = Type.Q6_K if layer % 2 == 0 else Type.Q4_K
        self.add_norm("ffn_norm", self.hidden)
        self.add_floats("ffn_gate_inp.weight", (self.experts, self.hidden), -0.04, 0.04)
        self.add_mlp("_exps", self.expert_width, down, self.experts)
        self.add_mlp("_shexp", self.shared_width, down)


def main() -> None:
    families: dict[str, type[Model]] = {"qwen35moe": Qwen35, "kimi-linear": KimiLinear, "granitehybrid": GraniteHybrid}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architecture", choices=families)
    parser.add_argument("output", type=Path, help="the GGUF to write (0.5 GB a layer; Kimi Linear 1.1, Granite 0.1)")
    parser.add_argument("--layers", type=int, default=PERIOD, help=f"({PERIOD})")
    args = parser.parse_args()
    families[args.architecture](args.layers).write(args.output, args.architecture)


if __name__ == "__main__":
    main()
