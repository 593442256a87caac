"""What offload-run says and reports about a GPU, with the simulator as that GPU."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from pack_support import make_pack
from support import BUILD, execute, id_list, row_errors

PROGRAM = "tests/gpu/simulator/offload-run-sim"

pytestmark = pytest.mark.skipif(not (BUILD / PROGRAM).exists(), reason="this build has no CUDA simulator")


def simulate(*arguments, expect=0, **settings):
    environment = os.environ | {f"CUDA_SIM_{name}": str(value) for name, value in settings.items()}
    return execute(PROGRAM, *arguments, "--no-profile", expect=expect, env=environment)


@pytest.fixture
def request_flags(recorded_gguf):
    reference = recorded_gguf("qwen3_moe")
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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen4_exp", "nemotron_h", "inkling2_loop", "kimi_k3", "qwen3_5"])
def test_tokens_are_decoded_as_graphs(tmp_path, recorded_model, family):
    """Only the first token is prefilled, so the decoded ones meet experts that are not in VRAM yet."""
    model, logits = recorded_model(family).model, {}
    for device in "cpu", "cuda":
        flags = ("--tokens", 5, "-n", 7, "--temp", 0, "--ignore-eos", "--draft", "off", "--kv-type", "f32", "-c", 64)
        outputs = ("--logits-out", tmp_path / "logits.f32", "--stats-json", tmp_path / "stats.json")
        simulate("-m", model, *flags, *outputs, "--device", device, "--graphs", "on")
        logits[device] = np.fromfile(tmp_path / "logits.f32", "<f4")
    assert np.abs(logits["cuda"] - logits["cpu"]).max() < 1e-3
    assert json.loads((tmp_path / "stats.json").read_text())["gpu"]["decode"]["graph_tokens"] >= 3


@pytest.mark.slow
def test_attention_in_registers_is_used_only_after_it_has_passed(tmp_path, recorded_model):
    reference = recorded_model("qwen3_moe")
    assert json.loads((reference.model / "config.json").read_text())["head_dim"] == 64
    logits = tmp_path / "logits.f32"
    prompt = ("--tokens", id_list(reference.tokens[:12]), "-n", 0, "--logits-out", logits)
    flags = ("-m", reference.model, *prompt, "--kv-type", "f16", "-c", 64, "--device", "cuda")
    broken = {"KERNEL": "attend_in_registers", "FAIL": "nan:1+"}
    for settings in (broken, {}):
        notes = simulate(*flags, **settings).stderr
        assert ("failed its self-test in attention in registers" in notes) == bool(settings)
        errors = row_errors(np.fromfile(logits, "<f4").reshape(12, -1), reference.logits[:12])
        # With either kernel, rounding to F16 tips one nearly tied router.
        assert np.count_nonzero(errors < 0.005) >= 11
    # The pass is remembered, so now it is the prompt that meets the broken kernel.
    assert "self-test in" not in simulate(*flags, **broken, expect=1).stderr


def check_prompt(folder, model, reference, length, *flags):
    logits = folder / "logits.f32"
    prompt = ("--tokens", id_list(reference.tokens[:length]), "-n", 0, "--logits-out", logits)
    result = simulate("-m", model, *prompt, "--kv-type", "f32", "-c", 64, *flags)
    assert row_errors(np.fromfile(logits, "<f4").reshape(length, -1), reference.logits[:length]).max() < 1e-3
    return result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen4_exp", "gemma4", "deepseek_v4", "kimi_linear", "nemotron_h", "granitemoehybrid", "deepseek_v32"]
)
def test_each_kind_of_layer_gives_its_recorded_logits(tmp_path, recorded_model, family):
    reference = recorded_model(family)
    notes = check_prompt(tmp_path, reference.model, reference, 12, "--device", "cuda", "-b", 5)
    assert "and the head" in notes and "no GPU kernel" not in notes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm5_next", "minimax_m3_vl", "deepseek_v41"])
def test_each_kind_of_indexer_gives_its_recorded_logits(tmp_path, recorded_model, family):
    """The prompt is long enough for every indexer to leave something out."""
    reference = recorded_model(family)
    notes = check_prompt(tmp_path, reference.model, reference, 36, "--device", "cuda", "-b", 19)
    assert "and the head" in notes and "no GPU kernel" not in notes


@pytest.mark.slow
def test_layers_that_share_a_cache_share_a_device(tmp_path, recorded_model):
    """The last four layers read one cache. Less VRAM than they need holds none of them."""
    reference = recorded_model("deepseek_v41")
    flags = ("--device", "cuda", "-b", 19, "--vram")
    assert "4 of 8 layers" in check_prompt(tmp_path, reference.model, reference, 24, *flags, "2300K")
    small = simulate("-m", reference.model, "--tokens", 5, "--kv-type", "f32", "-c", 64, *flags, "1600K", expect=1)
    assert "holds no layer" in small.stderr


@pytest.mark.slow
def test_transposed_experts_keep_a_model_on_the_cpu(tmp_path, recorded_model):
    reference = recorded_model("gpt_oss")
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


@pytest.mark.parametrize("failure, cause", [("fault:9", "error"), ("nan:9+", "not finite")])
def test_a_reply_goes_on_from_the_cpu(tmp_path, request_flags, failure, cause):
    flags = (*request_flags, "--kv-type", "f32", "--stats-json", tmp_path / "stats.json")
    sound = simulate(*flags)
    broken = simulate(*flags, KERNEL="score_then_chain", FAIL=failure)
    assert broken.stdout == sound.stdout and broken.stderr.count("carrying on from the CPU") == 1
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert (stats["device"], stats["gpu_fallback"], stats["prompt_tokens"]) == ("cpu", cause, 5)
    named = simulate(*flags, "--device", "cuda", KERNEL="score_then_chain", FAIL=failure, expect=1)
    assert "GPU 0" in named.stderr and "weights" not in named.stderr


def test_damaged_weights_are_blamed_only_once_the_cpu_agrees(tmp_path, recorded_gguf):
    import gguf

    model = tmp_path / "damaged.gguf"
    model.write_bytes(recorded_gguf("qwen3_moe").model.read_bytes())
    (norm,) = [tensor for tensor in gguf.GGUFReader(model, "r+").tensors if tensor.name == "output_norm.weight"]
    norm.data[0] = np.nan
    norm.data.flush()
    flags = ("-m", model, "--tokens", "1,2,3", "-n", 1)
    *notes, error = simulate(*flags, expect=1).stderr.splitlines()
    assert "the weights are damaged" in error and "carrying on from the CPU" in notes[-1]
    assert "weights" not in simulate(*flags, "--device", "cuda", expect=1).stderr


def test_a_wrong_kernel_is_named_in_a_note_and_in_the_statistics(tmp_path, request_flags):
    flags = (*request_flags, "--stats-json", tmp_path / "stats.json")
    result = simulate(*flags, KERNEL="gemm<", FAIL="wrong:1+")
    assert result.stderr.count("failed its self-test in GEMM") == 1
    assert result.stdout == simulate(*request_flags, "--device", "cpu").stdout
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert (stats["device"], stats["gpu_fallback"], stats["failed_kernel"]) == ("cpu", "self-test", "GEMM")


def test_a_pass_is_not_remembered_for_another_build(tmp_path, request_flags):
    rebuilt = tmp_path / "offload-run"
    shutil.copy(BUILD / PROGRAM, rebuilt)
    simulate(*request_flags)
    environment = os.environ | {"CUDA_SIM_KERNEL": "gemm<", "CUDA_SIM_FAIL": "wrong:1+"}
    assert "self-test" not in execute(PROGRAM, *request_flags, env=environment).stderr
    assert "failed its self-test" in execute(rebuilt, *request_flags, env=environment).stderr


def test_the_plan_counts_unified_memory_once(request_flags):
    plan = simulate(*request_flags, "--plan", "--mem", "1G", "--vram", "300M", UNIFIED=1).stdout
    assert re.search(r"the GPU +300.0 MiB", plan)


QUICK = ("--self-test", "--self-test-seconds", 1)


@pytest.mark.slow
def test_the_self_test_reports_every_check_and_its_measurements():
    report = json.loads(simulate(*QUICK, "--json", VRAM=2e8, LINK_RATE=5e9).stdout)
    assert report["passed"] and report["gpu"] == "CUDA simulator" and all(c["passed"] for c in report["checks"])
    assert {"GEMV", "GEMM", "attention", "routing", "the delta rule"} <= {c["kernel"] for c in report["checks"]}
    # The simulator's clock is a known function of the work.
    assert report["costs"]["to_gpu_bytes_s"] == pytest.approx(5e9, 0.02)
    assert report["costs"]["vram_bytes_s"] == pytest.approx(600e9, 0.02)
    assert report["costs"]["shortest_kernel_s"] == pytest.approx(5e-6)
    assert report["rates"][0]["seconds"] > 0 and report["untimed"] > 0


@pytest.mark.slow
def test_the_self_test_names_what_failed():
    wrong = simulate(*QUICK, KERNEL="Weigher", FAIL="wrong:1+", VRAM=2e8, expect=1)
    assert wrong.stdout.count("FAILED") == 1 and "FAILED: hyper-connections" in wrong.stdout
    assert "pinned RAM to VRAM" in wrong.stdout and "failed 1 of" in wrong.stderr
    report = json.loads(simulate(*QUICK, "--json", KERNEL="route_tokens", FAIL="fault:1", expect=1).stdout)
    assert not report["passed"] and report["checks"][-1]["kernel"] == "routing"
    assert "illegal memory access" in report["checks"][-1]["problem"]


def test_the_self_test_needs_a_gpu_and_no_model(request_flags):
    absent = simulate("--self-test", "--json", DEVICES=0, expect=1)
    assert absent.stdout == "" and "no GPU was found" in absent.stderr
    assert "number 3" in simulate("--self-test", "--device", "cuda:3", expect=1).stderr
    assert "takes no model" in simulate("--self-test", *request_flags, expect=2).stderr
    assert "go with --self-test" in simulate("--json", *request_flags, expect=2).stderr
