"""Models of real size whose files are nearly all holes.

Every weight is zero but for one path: from the embedding of PROMPT and ANSWER, through the last expert of the last
layer, to the logit of ANSWER. So a run gives ANSWER only if it reads the right bytes from the far end of the file.
"""

import json
import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from recurrent_model import EXPERTS, KimiLinear

PROMPT, ANSWER = 100_000, 777
LINK = 256  # the value of the stream that the expert writes and the head reads
ITEM_BYTES = {"F32": 4, "BF16": 2, "I64": 8, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
BF16_ONE, FP4_ONE, E8M0_ONE = b"\x80\x3f", b"\x02", b"\x7f"


@dataclass
class Hollow:
    """A tensor, and the bytes in it that are not zero."""

    size: int
    row_bytes: int
    patches: dict[int, bytes] = field(default_factory=dict)

    def put(self, row: int, offset: int, data: bytes) -> None:
        self.patches[row * self.row_bytes + offset] = data


def write_after_header(path: Path, tensors: list[Hollow], alignment: int) -> None:
    with path.open("r+b") as file:
        start = path.stat().st_size
        for tensor in tensors:
            start += -start % alignment
            for offset, data in tensor.patches.items():
                file.seek(start + offset)
                file.write(data)
            start += tensor.size
        file.truncate(start)


class DeepSeekV4:
    """The published tensors of a config, in one safetensors file."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.width = config, config["hidden_size"]
        self.header: dict[str, Any] = {}
        self.tensors: dict[str, Hollow] = {}
        self.end = 0
        self.add("embed.weight", "BF16", config["vocab_size"], self.width)
        for layer in range(config["num_hidden_layers"]):
            self.add_attention(f"layers.{layer}.attn", config["compress_ratios"][layer])
            self.add_experts(f"layers.{layer}.ffn", layer < config["num_hash_layers"])
            for part in ("attn", "ffn"):
                self.add(f"layers.{layer}.{part}_norm.weight", "BF16", self.width)
                self.add_connection(f"layers.{layer}.hc_{part}", (2 + config["hc_mult"]) * config["hc_mult"], 3)
        self.add_connection("hc_head", config["hc_mult"], 1)
        self.add("norm.weight", "BF16", self.width)
        self.add("head.weight", "BF16", config["vocab_size"], self.width)

    def add(self, name: str, kind: str, *shape: int) -> None:
        size = math.prod(shape) * ITEM_BYTES[kind]
        self.header[name] = {"dtype": kind, "shape": shape, "data_offsets": [self.end, self.end + size]}
        self.tensors[name] = Hollow(size, shape[-1] * ITEM_BYTES[kind])
        self.end += size

    def add_fp8(self, name: str, rows: int, columns: int) -> None:
        self.add(f"{name}.weight", "F8_E4M3", rows, columns)
        self.add(f"{name}.scale", "F8_E8M0", math.ceil(rows / 128), math.ceil(columns / 128))

    def add_connection(self, name: str, weights: int, scales: int) -> None:
        self.add(f"{name}_fn", "F32", weights, self.config["hc_mult"] * self.width)
        self.add(f"{name}_base", "F32", weights)
        self.add(f"{name}_scale", "F32", scales)

    def add_compressor(self, name: str, ratio: int, size: int) -> None:
        pooled = 2 * size if ratio == 4 else size
        self.add(f"{name}.ape", "F32", ratio, pooled)
        self.add(f"{name}.wkv.weight", "BF16", pooled, self.width)
        self.add(f"{name}.wgate.weight", "BF16", pooled, self.width)
        self.add(f"{name}.norm.weight", "BF16", size)

    def add_attention(self, name: str, ratio: int) -> None:
        config = self.config
        heads, size, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        grouped = config["o_groups"] * config["o_lora_rank"]
        self.add(f"{name}.attn_sink", "F32", heads)
        self.add(f"{name}.q_norm.weight", "BF16", rank)
        self.add(f"{name}.kv_norm.weight", "BF16", size)
        self.add_fp8(f"{name}.wq_a", rank, self.width)
        self.add_fp8(f"{name}.wq_b", heads * size, rank)
        self.add_fp8(f"{name}.wkv", size, self.width)
        self.add_fp8(f"{name}.wo_a", grouped, heads * size // config["o_groups"])
        self.add_fp8(f"{name}.wo_b", self.width, grouped)
        if ratio:
            self.add_compressor(f"{name}.compressor", ratio, size)
        if ratio == 4:
            self.add_compressor(f"{name}.indexer.compressor", ratio, config["index_head_dim"])
            self.add_fp8(f"{name}.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
            self.add(f"{name}.indexer.weights_proj.weight", "BF16", config["index_n_heads"], self.width)

    def add_experts(self, name: str, hashed: bool) -> None:
        experts, inner, top_k = (
            self.config[key] for key in ("n_routed_experts", "moe_intermediate_size", "num_experts_per_tok")
        )
        self.add(f"{name}.gate.weight", "BF16", experts, self.width)
        if hashed:
            self.add(f"{name}.gate.tid2eid", "I64", self.config["vocab_size"], top_k)
            for token in (PROMPT, ANSWER):
                self.tensors[f"{name}.gate.tid2eid"].put(token, 0, np.arange(top_k, dtype="<i8").tobytes())
        else:
            self.add(f"{name}.gate.bias", "F32", experts)
        shapes = {"w1": (inner, self.width), "w2": (self.width, inner), "w3": (inner, self.width)}
        for part, (rows, columns) in shapes.items():
            self.add_fp8(f"{name}.shared_experts.{part}", rows, columns)
            for expert in range(experts):
                self.add(f"{name}.experts.{expert}.{part}.weight", "I8", rows, columns // 2)
                self.add(f"{name}.experts.{expert}.{part}.scale", "F8_E8M0", rows, columns // 32)

    def write(self, folder: Path) -> None:
        tensors = self.tensors
        last, expert = f"layers.{self.config['num_hidden_layers'] - 1}", self.config["n_routed_experts"] - 1
        for token in (PROMPT, ANSWER):
            tensors["embed.weight"].put(token, 0, BF16_ONE)
        for name in (f"{last}.ffn_norm.weight", "norm.weight"):
            tensors[name].put(0, 0, BF16_ONE * self.width)
        tensors[f"{last}.ffn.gate.bias"].put(0, 4 * expert, struct.pack("<f", 1))
        for part, row in (("w1", 0), ("w3", 0), ("w2", LINK)):
            tensors[f"{last}.ffn.experts.{expert}.{part}.weight"].put(row, 0, FP4_ONE)
            tensors[f"{last}.ffn.experts.{expert}.{part}.scale"].put(row, 0, E8M0_ONE)
        tensors["head.weight"].put(ANSWER, 2 * LINK, BF16_ONE)
        header = json.dumps(self.header).encode()
        (folder / "config.json").write_text(json.dumps(self.config))
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
        write_after_header(folder / "model.safetensors", list(tensors.values()), 1)


def leading_ones(kind: Type) -> bytes:
    """A block whose first 16 or 32 values are 1, and the others 0."""
    if kind == Type.Q4_K:  # the two factors, the scales, the codes
        return struct.pack("<ee", 1, 0) + b"\x01" + bytes(11) + b"\x01" * 32 + bytes(96)
    return bytes(192) + b"\xff" + bytes(15) + struct.pack("<e", 1 / 32)  # Q6_K, whose code 0 stands for -32


def write_kimi_linear(path: Path) -> None:
    """As a GGUF in Q4_K_M's types."""
    model = KimiLinear(KimiLinear.real_layers)
    model.add_matrix("token_embd", model.vocabulary, model.hidden)
    model.add_matrix("output", model.vocabulary, model.hidden, kind=Type.Q6_K)
    model.add_norm("output_norm", model.hidden)
    model.add_layers()
    writer = gguf.GGUFWriter(path, "kimi-linear")
    model.write_header(writer)
    writer.close()
    kinds = {name: kind for name, kind, *_ in model.tensors}
    shapes = {name: gguf.quant_shape_to_byte_shape(shape, kind) for name, kind, shape, _ in model.tensors}
    tensors = {name: Hollow(math.prod(shape), shape[-1]) for name, shape in shapes.items()}

    def connect(name: str, row: int, column: int) -> None:
        block = leading_ones(kinds[name])
        tensors[name].put(row, column // 256 * len(block), block)

    last, expert = f"blk.{model.layers - 1}", EXPERTS - 1
    for token in (PROMPT, ANSWER):
        connect("token_embd.weight", token, 0)
    for name in (f"{last}.ffn_norm.weight", "output_norm.weight"):
        tensors[name].put(0, 0, struct.pack("<f", 1) * model.hidden)
    tensors[f"{last}.exp_probs_b.bias"].put(0, 4 * expert, struct.pack("<f", 1))
    for part in ("gate", "up"):
        connect(f"{last}.ffn_{part}_exps.weight", expert * model.expert_width, 0)
    connect(f"{last}.ffn_down_exps.weight", expert * model.hidden + LINK, 0)
    connect("output.weight", ANSWER, LINK)
    write_after_header(path, list(tensors.values()), gguf.GGUF_DEFAULT_ALIGNMENT)
