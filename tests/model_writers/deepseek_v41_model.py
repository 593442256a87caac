#!/usr/bin/env python3
"""Writes a small random DeepSeek V4.1 checkpoint, and records the logits that llama.cpp gives for it.

transformers does not know this family. The checkpoint goes through llama.cpp's own converter, whose source folder is
an argument. The logits come from llama-cpp-python 0.3.38 or later.
OUTDIR receives the files that record_models.py writes for other families, and the tokenizer that the n-grams need.
"""

import argparse
import bz2
import importlib
import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import quantised_layouts
import torch
from converted_gguf import Converter
from gguf_output import finish
from safetensors.torch import load_file, save_file
from spark_model import llama_cpp_logits

Config = dict[str, Any]

VOCABULARY, TOKENS, WIDTH, STREAMS = 312, 96, 64, 4
CONTROL_TOKENS = ["<pad>", "<s>", "</s>"]
# Several of these differ only in case, accents, white space or the form of a character, and so share a class.
WORDS = [
    "the",
    "The",
    " the",
    "THE",
    "é",
    "É",
    "e\u0301",
    "æ",
    "ﬁ",
    "fi",
    "  ",
    "\n\n",
    " \t",
    "\u00a0",
    "Ａ",
    "²",
    "İ",
]


def byte_spellings() -> list[str]:
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 0x100 + others.index(byte)) for byte in range(256)]


def tokenizer_json() -> Config:
    alphabet = byte_spellings()
    tokens, merges = CONTROL_TOKENS + alphabet, []
    for word in WORDS + [f" {letter}" for letter in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJ"]:
        spelled = "".join(alphabet[byte] for byte in word.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in tokens and len(tokens) < VOCABULARY:
                tokens.append(spelled[:end])
                merges.append([spelled[: end - 1], spelled[end - 1]])
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    byte_level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=True)
    return dict(
        version="1.0",
        added_tokens=[dict(id=number, content=text, **flags) for number, text in enumerate(CONTROL_TOKENS)],
        pre_tokenizer=byte_level,
        decoder=byte_level,
        model=dict(type="BPE", vocab={text: number for number, text in enumerate(tokens)}, merges=merges),
    )


def engram_settings(converter: Converter, folder: Path, layers: list[int]) -> Config:
    """The sizes that follow from the tokenizer in `folder`, as the converter computes them."""
    longest, heads, least = 4, 2, 53
    with converter.own_modules():
        module = importlib.import_module("conversion.deepseek41")
        primes = module.engram_primes(len(layers), longest, heads, least)
        token_map, classes = module.engram_compressed_token_map(folder)
    return dict(
        vocab_size=len(token_map),
        engram_layer_ids=layers,
        engram_num_embeddings=[sum(map(sum, table)) for table in primes],
        engram_max_ngram_size=longest,
        engram_vocab_size=least,
        engram_n_heads=heads,
        engram_head_dim=32,
        engram_pad_token_id=2,
        engram_compressed_vocab_size=classes,
    )


def settings(seed: int) -> Config:
    """The real model's features at toy size. With an odd seed, there are fewer blocks of candidates than choices."""
    return dict(
        model_type="deepseek_v41_text",
        hidden_size=WIDTH,
        num_hidden_layers=8,
        max_position_embeddings=4096,
        rms_norm_eps=1e-20,
        hidden_act="silu",
        tie_word_embeddings=False,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=64,
        qk_rope_head_dim=32,
        q_lora_rank=32,
        o_groups=2,
        o_lora_rank=32,
        sliding_window=9 + seed % 7,
        rope_theta=2000,
        compress_rope_theta=8000,
        rope_scaling=dict(rope_type="yarn", factor=8, beta_fast=32, beta_slow=1, original_max_position_embeddings=512),
        compress_ratios=[0, 2, 2, 2, 1, 1, 1, 1],
        kv_source_layer_ids=[1, 3, 4],
        index_source_layer_ids=[1, 3, 4, 6],
        index_n_heads=32,
        index_head_dim=64,
        index_topk=6,
        candidate_source_layer_id=4,
        candidate_topk_blocks=4 if seed % 2 else 7,
        candidate_block_size=4 if seed % 2 else 3,
        hc_mult=STREAMS,
        hc_sinkhorn_iters=20,
        hc_eps=1e-6,
        moe_intermediate_size=32,
        n_routed_experts=8,
        n_shared_experts=1,
        num_experts_per_tok=2,
        scoring_func="sqrtsoftplus",
        topk_method="noaux_tc",
        norm_topk_prob=True,
        routed_scaling_factor=1.5,
        swiglu_limit=2.0,
        num_nextn_predict_layers=0,
    )


def layer_shapes(config: Config, layer: int) -> dict[str, tuple[int, ...]]:
    heads, size, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
    index_heads, index_size = config["index_n_heads"], config["index_head_dim"]
    experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    grouped, mixes = config["o_groups"] * config["o_lora_rank"], (2 + STREAMS) * STREAMS
    shapes: dict[str, tuple[int, ...]] = {
        "attn.wq_a.weight": (rank, WIDTH),
        "attn.q_norm.weight": (rank,),
        "attn.wq_b.weight": (heads * size, rank),
        "attn.wkv.weight": (size, WIDTH),
        "attn.kv_norm.weight": (size,),
        "attn.attn_sink": (heads,),
        "attn.wo_a.weight": (grouped, heads * size // config["o_groups"]),
        "attn.wo_b.weight": (WIDTH, grouped),
        "ffn.gate.weight": (experts, WIDTH),
        "ffn.gate.bias": (experts,),
        "ffn.gate.bias_vl": (experts,),
    }
    for part in ("attn", "ffn"):
        shapes |= {f"{part}_norm.weight": (WIDTH,), f"hc_{part}_fn": (mixes, STREAMS * WIDTH)}
        shapes |= {f"hc_{part}_base": (mixes,), f"hc_{part}_scale": (3,)}
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
        shapes |= {f"ffn.{expert}.w{i}.weight": (WIDTH, inner) if i == 2 else (inner, WIDTH) for i in (1, 2, 3)}
    if layer in config["kv_source_layer_ids"]:
        shapes |= {"attn.compressor.wkv.weight": (size, WIDTH), "attn.compressor.norm.weight": (size,)}
        shapes |= {"attn.indexer.wk.weight": (index_size, size), "attn.indexer.k_norm.weight": (index_size,)}
        if config["compress_ratios"][layer] > 1:
            shapes["attn.compressor.wgate.weight"] = (size, WIDTH)
    if layer in config["index_source_layer_ids"]:
        shapes["attn.indexer.wq_b.weight"] = (index_heads * index_size, rank)
        shapes["attn.indexer.weights_proj.weight"] = (index_heads, WIDTH)
    if layer in config["engram_layer_ids"]:
        rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(layer)]
        found = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"] * config["engram_head_dim"]
        shapes["engram.embed.weight"] = (rows, config["engram_head_dim"])
        shapes["engram.wkv.weight"] = ((STREAMS + 1) * WIDTH, found)
        shapes |= {"engram.q_weight": (STREAMS, WIDTH), "engram.k_weight": (STREAMS, WIDTH)}
    return shapes


def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Matrices hold -1, 0 and 1 times a power of two, which compresses well and fits FP4 and FP8 without loss."""
    if "bias" in name or name.endswith("_base"):
        return torch.empty(shape).uniform_(-0.3, 0.3)
    if len(shape) == 1 or name.endswith(("q_weight", "k_weight")):
        return torch.empty(shape).uniform_(0.5, 1.5)
    step = 1.0 if "embed" in name else 2.0 ** round(math.log2(1.3 / math.sqrt(shape[1])))
    return torch.randint(-1, 2, shape) * step


def write_checkpoint(folder: Path, seed: int, converter: Converter) -> None:
    """`folder` already has a tokenizer.json, which decides the size of the vocabulary."""
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}) + "\n")
    text = settings(seed) | engram_settings(converter, folder, [1, 5])
    config = dict(architectures=["DeepseekV41ForCausalLM"], model_type="deepseek_v41", text_config=text)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (text["vocab_size"], WIDTH) for name in ("embed", "head")}
    shapes["norm.weight"] = (WIDTH,)
    for layer in range(text["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(text, layer).items()}
    torch.manual_seed(seed)
    save_file({name: draw(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")


def publish(checkpoint: Path, out: Path, fp4_experts: bool = True) -> Path:
    """Copies a checkpoint into the published types, without loss: FP4 experts, and FP8 tables and projections."""
    shutil.copytree(checkpoint, out)
    tensors = load_file(out / "model.safetensors")
    for name, values in list(tensors.items()):
        if ".experts." in name and fp4_experts:
            tile_rows, signs = 1, values.sign().unflatten(-1, (-1, 32))
            codes = 2 * (signs != 0) + 8 * (signs < 0)  # In E2M1, 2 stands for 1.0, and 8 is the sign.
            tensors[name] = quantised_layouts.pack(codes, 4, torch.int8)
        elif any(part in name for part in ("engram.embed", "engram.wkv", "attn.w", "wq_b", "shared_experts")):
            tile_rows = 1 if "embed" in name else 32
            tensors[name] = values.sign().to(torch.float8_e4m3fn)
        else:
            continue
        scales = torch.full((len(values) // tile_rows, values.shape[1] // 32), values.max().item())
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    save_file(tensors, out / "model.safetensors")
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] = dict(
        quant_method="fp8", weight_block_size=[32, 32], scale_fmt="ue8m0", expert_dtype="fp4"
    )
    (out / "config.json").write_text(json.dumps(config))
    return out


def widen(model: Path, out: Path) -> Path:
    """Copies a GGUF into float32. Both engines round the activations that multiply MXFP4, and not alike."""
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(out, "deepseek41")
    for key, field in reader.fields.items():
        if key.startswith(("deepseek41", "tokenizer")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    finish(writer)
    return out


def record(out: Path, seed: int, converter: Converter) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        checkpoint = scratch / "checkpoint"
        checkpoint.mkdir()
        (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer_json()) + "\n")
        write_checkpoint(checkpoint, seed, converter)
        converted = converter.convert(publish(checkpoint, scratch / "published"), scratch / "converted.gguf")
        # Half of the tokens are the words, so that their classes matter.
        rng = np.random.RandomState(seed)
        tokens = rng.randint(rng.choice([0, len(CONTROL_TOKENS) + 256], TOKENS), VOCABULARY).tolist()
        (out / "reference.json").write_text(json.dumps(tokens) + "\n")
        logits = llama_cpp_logits(widen(converted, scratch / "wide.gguf"), tokens, VOCABULARY)
        logits.astype("<f4").tofile(out / "reference.f32")
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(checkpoint / name, out / name)
        (out / "model.safetensors.bz2").write_bytes(bz2.compress((checkpoint / "model.safetensors").read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source folder")
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.outdir.mkdir(parents=True, exist_ok=True)
    record(args.outdir, args.seed, Converter(args.llama_cpp))


if __name__ == "__main__":
    main()
