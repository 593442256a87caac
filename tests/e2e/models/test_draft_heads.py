"""Heads for multi-token prediction guess as llama.cpp's do, and change nothing but the number of passes."""

import json

import numpy as np
import pytest
from draft_heads import HEAD_FAMILIES, HEAD_TOKENS, write_with_head
from family_support import edit, moved
from head_support import check_head, head_logits
from pack_support import make_pack
from support import evaluate, execute, id_list, offload_run


@pytest.fixture
def with_head(tmp_path, recorded_model):
    def write(family, **options):
        recorded = recorded_model(family)
        return moved(recorded, write_with_head(recorded.model, tmp_path / "with-head", family, **options))

    return write


@pytest.mark.parametrize("family", HEAD_FAMILIES)
def test_a_head_guesses_as_llama_cpp_does(with_head, family):
    model = with_head(family, for_llama_cpp=True).model
    check_head(family, model)
    check_head(family, model, restored=True)


def test_a_pack_keeps_the_head(tmp_path, with_head):
    model = with_head("glm4_moe").model
    assert np.array_equal(head_logits(make_pack(model, tmp_path / "model.pack")), head_logits(model))


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5", "deepseek_v3", "glm_moe_dsa"])
def test_guesses_change_no_token_logit_or_trace(tmp_path, with_head, family):
    model, outcomes = with_head(family).model, {}
    flags = ("-n", 60, "-c", 256, "--cache-slots", 12, "--temp", 0.8, "--seed", 5, "--ignore-eos")
    for draft in "off", "auto":
        trace = tmp_path / f"{draft}.trace"
        traced = () if family == "qwen3_5" else ("--trace-out", trace)
        outcome = evaluate(tmp_path, model, HEAD_TOKENS[:9], "--draft", draft, *flags, *traced)
        outcomes[draft] = (outcome.stdout, outcome.logits.tobytes(), traced and trace.read_text())
    assert outcomes["auto"] == outcomes["off"]
    assert outcome.stats["drafted_tokens"] >= 4


def test_several_sessions_are_verified_together(with_head):
    reference = with_head("qwen4_exp")
    report = json.loads(execute("tests/drivers/verify-driver", reference.model, "cpu", id_list(HEAD_TOKENS)).stdout)
    assert report["different"] == 0 and report["rolled_back"] > 10


def test_a_head_that_cannot_be_built_is_left_out(tmp_path, with_head):
    def without_a_norm(tensors):
        return {name: values for name, values in tensors.items() if name != "mtp.pre_fc_norm_hidden.weight"}

    broken = edit(tmp_path, with_head("qwen3_next"), arrays=without_a_norm)
    result = offload_run("-m", broken.model, "--tokens", "5,6", "-n", 4)
    assert "the MTP head is not used" in result.stderr and "mtp." in result.stderr


def test_a_head_that_gives_no_numbers_is_given_up(tmp_path, with_head):
    sound = with_head("qwen3_next")
    poisoned = edit(tmp_path, sound, arrays=lambda t: t | {"mtp.fc.weight": t["mtp.fc.weight"] * np.nan})
    flags = ("--tokens", "5,6", "-n", 12, "--temp", 0, "--ignore-eos")
    result = offload_run("-m", poisoned.model, *flags)
    assert result.stdout == offload_run("-m", sound.model, *flags).stdout
    assert result.stderr.count("the MTP head is no longer used") == 1


def test_a_profile_serves_with_and_without_the_head(tmp_path, with_head):
    model, profiles = with_head("glm4_moe").model, []
    for draft in "off", "auto":
        folder = tmp_path / draft
        flags = ("--tokens", "5,6", "-n", 30, "--temp", 0, "--ignore-eos", "--draft", draft)
        offload_run("-m", model, *flags, env={"XDG_CACHE_HOME": str(folder)})
        profiles.append({path.name: path.read_bytes() for path in folder.rglob("*.profile")})
    assert profiles[0] == profiles[1] and len(profiles[0]) == 1
