"""What offload-run says and reports about a GPU, with the simulator as that GPU."""

import json
import os

import numpy as np
import pytest
from pack_support import make_pack
from support import BUILD, execute, id_list, row_errors

PROGRAM = "tests/cuda_sim/offload-run-sim"

pytestmark = pytest.mark.skipif(not (BUILD / PROGRAM).exists(), reason="this build has no CUDA simulator")


def simulate(*arguments, expect=0, **settings):
    environment = os.environ | {f"CUDA_SIM_{name}": str(value) for name, value in settings.items()}
    return execute(PROGRAM, *arguments, "--no-profile", expect=expect, env=environment)


@pytest.fixture
def request_flags(gguf_fixture):
    reference = gguf_fixture("qwen3_moe")
    return ("-m", reference.model, "--tokens", id_list(reference.tokens[:5]), "-n", 8, "--temp", 0, "-c", 64)


def test_the_gpu_generates_what_the_cpu_does_and_reports_its_tiers(tmp_path, request_flags):
    flags = (*request_flags, "--kv-type", "f32", "--stats-json", tmp_path / "stats.json")
    on_cpu = simulate(*flags, "--device", "cpu")
    assert json.loads((tmp_path / "stats.json").read_text())["gpu"] is None
    on_gpu = simulate(*flags, "--device", "cuda:1", DEVICES=2)
    assert on_gpu.stdout == on_cpu.stdout and "were in VRAM" in on_gpu.stderr
    stats = json.loads((tmp_path / "stats.json").read_text())
    gpu = stats["gpu"]
    assert stats["device"] == "cuda" and gpu["cpu_layers"] == 0 and gpu["head"] and gpu["pinned"]
    assert stats["vram_hits"] > 0 and stats["vram_hits"] + stats["ram_hits"] == stats["hits"]
    assert gpu["prefill"]["promotions"] > 0 and gpu["decode"]["bytes_to_gpu"] > 0 < gpu["decode"]["bytes_from_gpu"]


def check_prompt(folder, model, reference, length, *flags):
    logits = folder / "logits.f32"
    prompt = ("--tokens", id_list(reference.tokens[:length]), "-n", 0, "--logits-out", logits)
    result = simulate("-m", model, *prompt, "--kv-type", "f32", "-c", 64, *flags)
    assert row_errors(np.fromfile(logits, "<f4").reshape(length, -1), reference.logits[:length]).max() < 1e-3
    return result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("family, seed", [("qwen4_exp", 103), ("deepseek_v32", 0)])
def test_families_that_have_no_converted_fixture(tmp_path, tiny_model, family, seed):
    reference = tiny_model(family, seed)
    notes = check_prompt(tmp_path, reference.model, reference, 12, "--device", "cuda", "-b", 5)
    assert "and the head" in notes and "no GPU kernel" not in notes


@pytest.mark.slow
def test_transposed_experts_keep_a_model_on_the_cpu(tmp_path, tiny_model):
    reference = tiny_model("gpt_oss", 102)
    assert "multiply_transposed, which has no GPU kernel" in check_prompt(tmp_path, reference.model, reference, 5)


def test_a_compressed_pack_streams_to_the_gpu(tmp_path, gguf_fixture):
    reference = gguf_fixture("gpt_oss")
    pack = make_pack(reference.model, tmp_path / "model.pack", "--zstd")
    check_prompt(tmp_path, pack, reference, 40, "--device", "cuda", "-b", 36, "--cache-slots", 4)


def test_without_a_gpu_only_auto_falls_back(request_flags):
    assert simulate(*request_flags, DEVICES=0).stderr.count("using the CPU: no GPU was found") == 1
    assert "no GPU was found" in simulate(*request_flags, "--device", "cuda", DEVICES=0, expect=1).stderr
    assert "CPU" not in simulate(*request_flags, "--device", "cpu", DEVICES=0).stderr


def test_a_budget_beyond_the_free_vram_is_lowered(request_flags):
    assert "has only" in simulate(*request_flags, "--vram", "8G").stderr


@pytest.mark.slow
def test_the_plan_says_what_stays_on_the_cpu(request_flags):
    assert "for lack of VRAM" in simulate(*request_flags, "--plan", "--vram", "700K", "-b", 8).stdout
    whole = simulate(*request_flags, "--plan", "--cpu-moe").stdout
    assert "and the head" in whole and whole.count("expert slots") == 1 and "On the CPU" not in whole
