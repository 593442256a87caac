#!/usr/bin/env python3
"""Writes tests/data/models: a tiny random checkpoint of each family, and the logits that transformers gives for it.

This needs the packages that `./bootstrap test-references` installs. The tests that read the files do not.
"""

import argparse
import bz2
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tiny_model
import torch
import transformers

FOLDER = Path(__file__).resolve().parents[1] / "data/models"
# Enough for a token for each byte, a few control tokens and some words.
VOCABULARY = 312
# A seed also picks the shapes. These give small models, which keeps the repository small.
SEEDS = {
    "llama": 9,
    "mixtral": 1,
    "qwen2_moe": 37,
    "qwen3_moe": 10,
    "olmoe": 32,
    "granitemoe": 21,
    "granitemoehybrid": 180,
    "nemotron_h": 1,
    "gpt_oss": 24,
    "deepseek_v2": 26,
    "deepseek_v3": 4,
    "glm4_moe": 11,
    "minimax_m2": 19,
    "mimo_v2_flash": 10,
    "gemma4": 5,
    "qwen3_next": 4,
    "qwen3_5_moe": 16,
    "qwen4_exp": 61,
    "kimi_linear": 26,
    "deepseek_v4": 27,
    "glm_moe_dsa": 31,
    "deepseek_v32": 49,
    "muse_glimmer": 5,
    "qwen3": 53,
    "qwen3_5": 18,
    "glm5_next": 27,
    "minimax_m3_vl": 62,
}
# K-quants need rows of 256 values.
WIDE = {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
# By the name of its folder, a model's family and the changes to its config.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {family: (family, {}) for family in tiny_model.FAMILIES}
MODELS["qwen3_moe_wide"] = ("qwen3_moe", WIDE)


def record(name: str) -> None:
    family, changes = MODELS[name]
    # Weights of -1, 0 and 1 take the least space. The model that gets quantised has more levels, to use more codes.
    largest = 4 if changes is WIDE else 1
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        saved = Path(temporary)
        tiny_model.build(family, saved, SEEDS[family], coarse=largest, changes=changes | {"vocab_size": VOCABULARY})
        for file in ("config.json", "reference.json", "reference.f32"):
            shutil.copyfile(saved / file, folder / file)
        (folder / "model.safetensors.bz2").write_bytes(bz2.compress((saved / "model.safetensors").read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; default: all")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model named {unknown.pop()}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names:
        record(name)


if __name__ == "__main__":
    main()
