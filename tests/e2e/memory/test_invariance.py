"""On the CPU, a token's logits do not depend on which other tokens share its pass."""

import json

import pytest
from support import evaluate, execute, id_list

CONVERTED = [
    "qwen3_moe_q4_k_m", "llama", "gpt_oss", "deepseek_v2_lite", "deepseek_v3", "gemma4", "muse_glimmer", "glm_moe_dsa",
    "deepseek_v4", "qwen3_next", "kimi_linear", "deepseek_v4_mxfp4",
]  # fmt: skip


def long_prompt(reference):
    """Long enough for attention to be split, and for windows and sparse choices to be at work."""
    return (reference.tokens * 30)[:600]


def check_chunk_sizes(folder, model, tokens, *flags):
    logits = [
        evaluate(folder, model, tokens, "-n", 4, "-c", 640, "-b", size, *flags).logits for size in (600, 1, 7, 67)
    ]
    assert [rows.tobytes() == logits[0].tobytes() for rows in logits] == [True] * 4


@pytest.mark.parametrize("name", CONVERTED)
def test_the_chunk_size_changes_no_bit(tmp_path, gguf_fixture, name):
    reference = gguf_fixture(name)
    check_chunk_sizes(tmp_path, reference.model, long_prompt(reference))


@pytest.mark.slow
@pytest.mark.parametrize("family, seed", [("qwen4_exp", 103), ("deepseek_v32", 0), ("gpt_oss", 102)])
def test_nor_in_families_without_a_converted_fixture(tmp_path, tiny_model, family, seed):
    reference = tiny_model(family, seed)
    check_chunk_sizes(tmp_path, reference.model, long_prompt(reference))


@pytest.mark.parametrize("name", ["qwen3_moe_q4_k_m", "gemma4", "deepseek_v4_mxfp4", "qwen3_next", "glm_moe_dsa"])
def test_a_decoded_row_is_the_same_alone_and_among_others(gguf_fixture, name):
    reference = gguf_fixture(name)
    report = json.loads(execute("tests/drivers/batch-driver", reference.model, id_list(long_prompt(reference))).stdout)
    assert report == {"compared": 11 * 3, "different": 0}


def verify(reference, tokens, program="tests/drivers/verify-driver", device="cpu"):
    report = json.loads(execute(program, reference.model, device, id_list(tokens)).stdout)
    assert report["compared"] > len(tokens) / 2 and report["rolled_back"] > 10
    return report


@pytest.mark.parametrize("name", CONVERTED)
def test_a_verify_pass_that_is_rolled_back_equals_plain_decoding(gguf_fixture, name):
    reference = gguf_fixture(name)
    assert verify(reference, long_prompt(reference))["different"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("family, seed", [("qwen4_exp", 103), ("deepseek_v32", 0), ("gpt_oss", 102)])
def test_rolling_back_in_families_without_a_converted_fixture(tiny_model, family, seed):
    reference = tiny_model(family, seed)
    assert verify(reference, long_prompt(reference))["different"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v4", "gemma4"])
def test_rolling_back_on_the_simulated_gpu(gguf_fixture, name):
    reference = gguf_fixture(name)
    report = verify(reference, long_prompt(reference)[:40], "tests/gpu/simulator/verify-driver-sim", "cuda")
    assert report["distance"] < 0.05
