#!/usr/bin/env python3
"""Writes tests/data/draft_heads: what llama.cpp computes for the MTP heads that draft_heads.py adds to tiny models.

This needs the packages that `./bootstrap test-references` installs, and llama-cpp-python. The tests that read the
files do not.
"""

import argparse
import bz2
import ctypes
import shutil
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import published_layout
from converted_gguf import Converter
from draft_heads import (
    GUESSES,
    HEAD_FAMILIES,
    HEAD_TOKENS,
    RECORDED_HEADS,
    RECORDED_LOGITS,
    guessing_places,
    write_with_head,
)


class Runner:
    """A context of llama.cpp's, for the model or for its head, that gives logits and hidden states."""

    def __init__(self, model: Any, is_head: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = 256
        options.n_threads = options.n_threads_batch = 1
        options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        options.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP if is_head else llama_cpp.LLAMA_CONTEXT_TYPE_DEFAULT
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.width = llama_cpp.llama_model_n_embd_out(model)
        self.length = 0
        llama_cpp.llama_set_embeddings_nextn(self.context, True, False)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        self.length = 0

    def run(self, tokens: list[int], previous: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the last token's logits, and every token's hidden state."""
        batch = llama_cpp.llama_batch_ext_init(self.context)
        for row, token in enumerate(tokens):
            index = llama_cpp.llama_batch_ext_add_token(batch, 0, token)
            llama_cpp.llama_batch_ext_set_pos(batch, index, (llama_cpp.llama_pos * 4)(*[self.length + row] * 4))
            llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
            if previous is not None:
                values = previous[row].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                assert llama_cpp.llama_batch_ext_set_embd_state(
                    batch, index, llama_cpp.llama_embd(values, 1, self.width)
                )
        assert llama_cpp.llama_process(self.context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        llama_cpp.llama_batch_ext_free(batch)
        self.length += len(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.context, len(tokens) - 1)
        hidden = llama_cpp.llama_get_embeddings_nextn(self.context)
        return (
            np.ctypeslib.as_array(logits, (RECORDED_LOGITS,)).copy(),
            np.ctypeslib.as_array(hidden, (len(tokens), self.width)).copy(),
        )


def head_logits(path: Path) -> np.ndarray:
    """As [0 for a whole sequence or 1 for a restored one, guess, logit]."""
    options = llama_cpp.llama_model_default_params()
    options.load_mtp = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    _, hidden = Runner(model, is_head=False).run(HEAD_TOKENS)
    head = Runner(model, is_head=True)
    rows = []
    for start in 0, guessing_places()[0] - 1:
        for place in guessing_places():
            head.clear()
            previous = np.concatenate([np.zeros_like(hidden[:1]), hidden[start:place]])
            logits, own = head.run(HEAD_TOKENS[start : place + 1], previous)
            rows.append(logits)
            for token in HEAD_TOKENS[place + 1 : place + GUESSES]:
                logits, own = head.run([token], own[-1:])
                rows.append(logits)
    both: np.ndarray = np.reshape(rows, (2, -1, RECORDED_LOGITS))
    return both


def record(family: str, converter: Converter, folder: Path) -> None:
    recorded, saved = RECORDED_HEADS.parent / "models" / family, folder / "saved"
    saved.mkdir()
    shutil.copyfile(recorded / "config.json", saved / "config.json")
    (saved / "model.safetensors").write_bytes(bz2.decompress((recorded / "model.safetensors.bz2").read_bytes()))
    published_layout.respell(saved, folder / "published")
    checkpoint = write_with_head(folder / "published", folder / "with-head", family, for_llama_cpp=True)
    model = converter.convert(checkpoint, folder / "model.gguf", mtp="with")
    np.save(RECORDED_HEADS / f"{family}.npy", head_logits(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, for its converter")
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(HEAD_FAMILIES)}; default: all")
    args = parser.parse_args()
    RECORDED_HEADS.mkdir(exist_ok=True)
    for family in args.families or HEAD_FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            record(family, Converter(args.source), Path(folder))


if __name__ == "__main__":
    main()
