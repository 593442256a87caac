"""On the CPU, a token's logits do not depend on which other tokens share its pass."""

import json

import pytest
from support import QUANTISED, RECORDED, evaluate, execute, id_list

# The GGUFs whose types or tensors differ from those of the recorded checkpoints.
CONVERTED = ["qwen3_moe_q4_k_m", "gpt_oss", "deepseek_v2_lite", "deepseek_v3", "kimi_linear", "deepseek_v4_mxfp4"]


def long_prompt(reference):
    """Long enough for attention to be split, and for windows and sparse choices to be at work."""
    return (reference.tokens * 30)[:600]


def check_chunk_sizes(folder, model, tokens, *flags):
    logits = [
        evaluate(folder, model, tokens, "-n", 4, "-c", 640, "-b", size, *flags).logits for size in (600, 1, 7, 67)
    ]
    assert [rows.tobytes() == logits[0].tobytes() for rows in logits] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTED)
def test_the_chunk_size_changes_no_bit(tmp_path, gguf_fixture, name):
    reference = gguf_fixture(name)
    check_chunk_sizes(tmp_path, reference.model, long_prompt(reference))


@pytest.mark.parametrize("name", RECORDED)
def test_the_chunk_size_changes_no_bit_in_any_family(tmp_path, recorded, name):
    reference = recorded(name)
    check_chunk_sizes(tmp_path, reference.model, long_prompt(reference))


def check_batches(reference):
    report = json.loads(execute("tests/drivers/batch-driver", reference.model, id_list(long_prompt(reference))).stdout)
    assert report == {"compared": 11 * 3, "different": 0}


@pytest.mark.parametrize(
    "name",
    [QUANTISED, "gemma4", "deepseek_v4", "qwen3_next", "nemotron_h", "glm_moe_dsa", "deepseek_v41", "minimax_m3_vl"],
)
def test_a_decoded_row_is_the_same_alone_and_among_others(recorded, name):
    check_batches(recorded(name))


@pytest.mark.parametrize("name", ["qwen3_moe_q4_k_m", "deepseek_v4_mxfp4"])
def test_and_so_is_a_row_of_a_model_that_llama_cpp_quantised(gguf_fixture, name):
    check_batches(gguf_fixture(name))


def verify(reference, tokens, program="tests/drivers/verify-driver", device="cpu"):
    report = json.loads(execute(program, reference.model, device, id_list(tokens)).stdout)
    assert report["compared"] > len(tokens) / 2 and report["rolled_back"] > 10
    return report


@pytest.mark.parametrize("name", CONVERTED)
def test_a_verify_pass_that_is_rolled_back_equals_plain_decoding(gguf_fixture, name):
    reference = gguf_fixture(name)
    assert verify(reference, long_prompt(reference))["different"] == 0


@pytest.mark.parametrize("name", RECORDED)
def test_rolling_back_in_any_family(recorded, name):
    reference = recorded(name)
    assert verify(reference, long_prompt(reference))["different"] == 0


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "qwen3_next",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("nemotron_h", "deepseek_v4", "gemma4")),
    ],
)
def test_rolling_back_on_the_simulated_gpu(recorded, name):
    reference = recorded(name)
    report = verify(reference, long_prompt(reference)[:40], "tests/gpu/simulator/verify-driver-sim", "cuda")
    assert report["distance"] < 0.05
