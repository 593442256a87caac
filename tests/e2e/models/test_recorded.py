"""Every family against the logits that transformers gave for the checkpoints in tests/data/models."""

import json
import re

import pytest
import qwen4_gguf
from family_support import FEW_SLOTS, check, check_chunks, check_gguf, moved
from pack_support import make_pack
from support import FAMILIES, RECORDED, ROOT, offload_run


def test_every_family_has_a_recorded_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "none"}))
    refusal = offload_run("-m", tmp_path, "--plan", expect=1).stderr
    supported = re.search(r"these are: (.*)", refusal)[1].split(", ")
    # transformers lacks Spark, so test_families.py compares it with logits recorded from llama.cpp.
    assert set(supported) - set(RECORDED) == {"spark2_5"} and (ROOT / "tests/data/spark2_5").exists()


@pytest.mark.parametrize("name", RECORDED)
def test_a_checkpoint_and_its_pack(tmp_path, recorded_model, name):
    reference = recorded_model(name)
    check_chunks(tmp_path, reference)
    check(tmp_path, moved(reference, make_pack(reference.model, tmp_path / "model.pack")), *FEW_SLOTS)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3"])
def test_a_gguf_and_its_pack(tmp_path, recorded_gguf, family):
    check_gguf(tmp_path, recorded_gguf(family))


def test_qwen4_as_gguf(tmp_path, recorded_model):
    source = recorded_model("qwen4_exp")
    qwen4_gguf.convert(source.model, tmp_path / "model.gguf")
    check_gguf(tmp_path, moved(source, tmp_path / "model.gguf"))
