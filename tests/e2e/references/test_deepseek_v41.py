"""DeepSeek V4.1 in its published types and as llama.cpp's converter writes it, against llama.cpp's recorded logits."""

import json
import shutil

import deepseek_v41_model
import numpy as np
import pytest
from converted_gguf import Converter
from family_support import EXACT, FEW_SLOTS, check, check_gguf, moved
from huggingface_hub import hf_hub_download
from pack_support import make_pack
from source_packages import llama_cpp
from support import evaluate, row_errors


@pytest.fixture(scope="module")
def converter():
    return Converter(llama_cpp())


def publish_and_convert(folder, checkpoint, converter):
    published = deepseek_v41_model.publish(checkpoint, folder / "published")
    return published, converter.convert(published, folder / "model.gguf")


def test_tables_and_projections_in_fp8(tmp_path, recorded_model):
    reference = recorded_model("deepseek_v41")
    published = deepseek_v41_model.publish(reference.model, tmp_path / "published", fp4_experts=False)
    check(tmp_path, moved(reference, published), *FEW_SLOTS)


def test_fp4_experts_and_the_converters_gguf(tmp_path, recorded_model, converter):
    """FP4 experts multiply activations of 8 bits, so only the widened GGUF gives the logits exactly.

    That rounding tips many routers and indexers of so small a model. With the converter's GGUF, llama.cpp's own logits
    move by 0.03 in the first row and by 0.44 in the median row.
    """
    reference = recorded_model("deepseek_v41")
    published, converted = publish_and_convert(tmp_path, reference.model, converter)
    check_gguf(tmp_path, moved(reference, deepseek_v41_model.widen(converted, tmp_path / "wide.gguf")))
    for model in published, converted:
        logits = evaluate(tmp_path, model, reference.tokens, *EXACT).logits
        errors = row_errors(logits, reference.logits)
        assert errors[0] < 0.1 and np.median(errors) < 0.7
        pack = make_pack(model, tmp_path / f"{model.stem}.pack")
        assert np.array_equal(evaluate(tmp_path, pack, reference.tokens, *EXACT, *FEW_SLOTS).logits, logits)


@pytest.mark.slow
def test_the_classes_of_a_real_vocabulary_are_the_converters(tmp_path, converter):
    """A checkpoint's classes are derived here, and a GGUF's by the converter. One wrong class shifts all later ones."""
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    tokenizer = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json")
    shutil.copyfile(tokenizer, checkpoint / "tokenizer.json")
    deepseek_v41_model.write_checkpoint(checkpoint, 0, converter)
    _, converted = publish_and_convert(tmp_path, checkpoint, converter)
    wide = deepseek_v41_model.widen(converted, tmp_path / "wide.gguf")
    size = json.loads((checkpoint / "config.json").read_text())["text_config"]["vocab_size"]
    tokens = np.linspace(0, size - 1, 40, dtype=int).tolist()
    derived, listed = (evaluate(tmp_path, model, tokens, *EXACT).logits for model in (checkpoint, wide))
    assert row_errors(derived, listed).max() < 1e-3
