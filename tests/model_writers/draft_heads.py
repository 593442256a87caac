"""Gives a tiny checkpoint a head for multi-token prediction (MTP), named as its family's makers name it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

QWEN_FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp"]
HEAD_FAMILIES = [*QWEN_FAMILIES, "glm4_moe", "deepseek_v3", "glm_moe_dsa", "deepseek_v32", "glm5_next"]
# What llama.cpp computed for each family's head; record_draft_heads.py writes them.
RECORDED_HEADS = Path(__file__).resolve().parents[1] / "data/draft_heads"
HEAD_TOKENS = [(37 * i * i + 11 * i) % 300 + 3 for i in range(54)]
RECORDED_LOGITS = 24  # of each row
GUESSES = 3

Tensors = dict[str, np.ndarray]


def guessing_places() -> list[int]:
    """The lengths of the sequence at which tests/drivers/head_driver.c runs the head."""
    places = [len(HEAD_TOKENS) // 3]
    while places[-1] + GUESSES <= len(HEAD_TOKENS):
        places.append(places[-1] + (1 if len(places) % 2 else 2))
    return places[:-1]


def changed_layer(tensors: Tensors) -> Tensors:
    """A layer with full attention, and with experts and an indexer if any has them, by names within the layer.

    Its matrices are scaled, so that no test passes with the original in their place.
    """
    layers: dict[str, Tensors] = {}
    for name, values in tensors.items():
        if found := re.fullmatch(r"(model\.(?:language_model\.)?layers\.\d+\.)(.*)", name):
            layers.setdefault(found[1], {})[found[2]] = values * np.float32(-0.5) if values.ndim > 1 else values
    wanted = ["self_attn.o_proj", "experts.", "indexer."]
    best = max(layers.values(), key=lambda layer: [any(part in name for name in layer) for part in wanted])
    if not any("indexer." in name for name in best):
        best |= {name: values for layer in layers.values() for name, values in layer.items() if "indexer." in name}
    return {
        name: values
        for name, values in best.items()
        if not name.startswith("ple.") and not re.search(r"^hc_|_hc\.", name)
    }


def head_tensors(tensors: Tensors, family: str, width: int, layers: int, streams: int) -> Tensors:
    random = np.random.default_rng(1)

    def matrix(rows: int, columns: int) -> np.ndarray:
        values: np.ndarray = random.integers(-1, 2, (rows, columns)) / np.sqrt(columns)
        return values.astype(np.float32)

    def norm(size: int) -> np.ndarray:
        # Qwen's checkpoints store a norm's weights minus 1.
        values: np.ndarray = random.uniform(0.5, 1.5, size) - (1 if family in QWEN_FAMILIES else 0)
        return values.astype(np.float32)

    layer = changed_layer(tensors)
    if family not in QWEN_FAMILIES:
        own = {"enorm": norm(width), "hnorm": norm(width), "eh_proj": matrix(width, 2 * width)}
        own["shared_head.norm"] = norm(width)
        layer |= {f"{name}.weight": values for name, values in own.items()}
        prefix = next(name for name in tensors if ".layers.0." in name and "visual" not in name).partition("layers.")[0]
        return {f"{prefix}layers.{layers}.{name}": values for name, values in layer.items()}

    own = {"pre_fc_norm_embedding": norm(width), "pre_fc_norm_hidden": norm(streams * width)}
    if family == "qwen4_exp":
        own |= {"fc_embedding": matrix(width, width), "fc_hidden": matrix(width, width)}
        for name, values in tensors.items():
            if found := re.search(r"(hyper_connection_mixer\..*)\.weight", name):
                own[found[1]] = values * np.float32(-0.5)
    else:
        own |= {"fc": matrix(width, 2 * width), "norm": norm(width)}
    head = {f"mtp.{name}.weight": values for name, values in own.items()}
    return head | {f"mtp.layers.0.{name}": values for name, values in layer.items()}


def write_with_head(checkpoint: Path, out: Path, family: str, for_llama_cpp: bool = False) -> Path:
    """Copies a checkpoint and adds a head.

    llama.cpp runs no indexer in the heads of DeepSeek-V3.2 and GLM-5, so for it their indexers choose every token.
    Flash-Next loses its table of n-grams, which has a shape that llama.cpp refuses.
    """
    shutil.copytree(checkpoint, out)
    config = json.loads((out / "config.json").read_text())
    text = config.get("text_config", config)
    text["mtp_num_hidden_layers" if family in QWEN_FAMILIES else "num_nextn_predict_layers"] = 1
    tensors = safetensors.numpy.load_file(out / "model.safetensors")
    if for_llama_cpp and family in ("glm_moe_dsa", "deepseek_v32"):
        text["index_topk"] = 64
    if for_llama_cpp and family == "deepseek_v3":
        # The converter keeps the head only for GLM-4.7-Flash, which computes as DeepSeek-V3 does.
        config["architectures"] = ["Glm4MoeLiteForCausalLM"]
    if for_llama_cpp and "ple_layer_ids" in text:
        text["ple_layer_ids"] = []
        tensors = {name: values for name, values in tensors.items() if ".ple." not in name}
    (out / "config.json").write_text(json.dumps(config))
    head = head_tensors(tensors, family, text["hidden_size"], text["num_hidden_layers"], text.get("hc_count", 1))
    safetensors.numpy.save_file(tensors | head, out / "model.safetensors")
    return out
