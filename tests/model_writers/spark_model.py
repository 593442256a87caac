#!/usr/bin/env python3
"""Write a small random Spark-X2.5 model, as a GGUF and as a Hugging Face folder.

transformers does not know this family. Run as a program, this records the logits that llama.cpp gives for the
GGUF, in the form that tiny_model.py writes them; that needs llama-cpp-python 0.3.38 or later.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_output import finish
from safetensors.numpy import save_file

VOCAB, WIDTH, INNER, HEADS, KV_HEADS, HEAD, WINDOW = 48, 96, 160, 6, 2, 32, 13
SLIDING = [True, True, True, False, True]
FULL_BASE, SLIDING_BASE = 5e4, 2e3
TOKENS = [7 * i * i % 47 for i in range(80)]

# The published name, the GGUF name and the shape.
OUTER = [("model.embedding", "token_embd", (VOCAB, WIDTH)), ("model.norm", "output_norm", (WIDTH,))]
LAYER = [
    ("input_layernorm", "attn_norm", (WIDTH,)),
    ("self_attn.q_k_v_proj", "attn_qkv", ((HEADS + 2 * KV_HEADS) * HEAD, WIDTH)),
    ("self_attn.g_proj", "attn_gate", (HEADS, WIDTH)),
    ("self_attn.out_proj", "attn_output", (WIDTH, HEADS * HEAD)),
    ("post_attention_layernorm", "ffn_norm", (WIDTH,)),
    ("mlp.gate_proj", "ffn_gate", (INNER, WIDTH)),
    ("mlp.up_proj", "ffn_up", (INNER, WIDTH)),
    ("mlp.down_proj", "ffn_down", (WIDTH, INNER)),
]


def tensors() -> list[tuple[str, str, Any]]:
    rng = np.random.RandomState(0)  # its stream never changes, so the recording stays valid

    def draw(shape: tuple[int, ...]) -> Any:
        return rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, 1.4 / np.sqrt(shape[1]), shape)

    layers = [(f"model.layers.{i}.{a}", f"blk.{i}.{b}", shape) for i in range(len(SLIDING)) for a, b, shape in LAYER]
    return [(f"{a}.weight", f"{b}.weight", draw(shape).astype(np.float32)) for a, b, shape in [*OUTER, *layers]]


def write_gguf(path: Path) -> Path:
    writer = gguf.GGUFWriter(path, "spark2_5")
    counts = {
        "vocab_size": VOCAB,
        "context_length": 4096,
        "block_count": len(SLIDING),
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.sliding_window": WINDOW,
        "rope.dimension_count": HEAD // 4,
        "rope.dimension_count_swa": HEAD,
    }
    for key, count in counts.items():
        writer.add_uint32(f"spark2_5.{key}", count)
    writer.add_array("spark2_5.attention.sliding_window_pattern", SLIDING)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(FULL_BASE)
    writer.add_float32("spark2_5.rope.freq_base_swa", SLIDING_BASE)
    writer.add_tokenizer_model("none")
    for _, name, tensor in tensors():
        writer.add_tensor(name, tensor)
    finish(writer)
    return path


def write_folder(folder: Path) -> Path:
    config = {
        "model_type": "spark2_5",
        "vocab_size": VOCAB,
        "max_position_embeddings": 4096,
        "num_hidden_layers": len(SLIDING),
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "hidden_act": "gelu",
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "headwise_attn_output_gate": True,
        "gate_attn_act_mode": "sigmoid",
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in SLIDING],
        "rope_parameters": {
            "full_attention": {"rope_theta": FULL_BASE, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_theta": SLIDING_BASE, "partial_rotary_factor": 1.0},
        },
        "tie_word_embeddings": True,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor for name, _, tensor in tensors()}, folder / "model.safetensors")
    return folder


def llama_cpp_logits(path: Path, tokens: list[int], vocab: int) -> Any:
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    params = llama.llama_context_default_params()
    params.type_k = params.type_v = llama.GGML_TYPE_F32
    params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.n_threads = params.n_threads_batch = 1
    context = llama.llama_init_from_model(model, params)
    rows = []
    for token in tokens:
        ids = (llama.llama_token * 1)(token)
        if llama.llama_decode(context, llama.llama_batch_get_one(ids, 1)):
            raise SystemExit("llama_decode failed")
        rows.append(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocab,)).copy())
    return np.stack(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outdir", type=Path)
    out = parser.parse_args().outdir
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        logits = llama_cpp_logits(write_gguf(Path(scratch) / "model.gguf"), TOKENS, VOCAB)
        logits.astype("<f4").tofile(out / "reference.f32")
    (out / "reference.json").write_text(json.dumps(TOKENS) + "\n")
