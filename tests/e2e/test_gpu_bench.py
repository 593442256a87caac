"""The GPU's benchmarks and its hardware check, with the simulator as that GPU. Its clock measures nothing."""

import json
import os
import subprocess

import pytest
from support import BUILD, ROOT, execute, unsanitized

BENCH = "tests/cuda_sim/offload-bench-sim"
SMALL = ("--rows", "64", "--columns", "256", "-c", "10", "--ring", "128K")


def test_every_kernel_is_checked_and_timed():
    results = json.loads(execute(BENCH, "gpu", *SMALL, "--tokens", 1, "--json").stdout)
    by_kernel = {result["kernel"]: result for result in results}
    assert {"F32", "Q4_K", "IQ1_S", "FP8", "attention"} <= set(by_kernel)
    assert by_kernel["Q8_0"]["bytes_s"] / by_kernel["Q8_0"]["operations_s"] == pytest.approx(34 / 64, 1e-3)
    assert all(result["bytes_s_limit"] > 0 for result in results)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (("--kernel", "Q9"), 2, "no kernel 'Q9'"),
        (("--columns", 100), 2, "multiple of 256"),
        (("--ring", "1K"), 1, "--ring must be at least"),
        (("--gpu", 3), 1, "no GPU was found"),
    ],
)
def test_bad_requests_are_refused(flags, status, words):
    assert words in execute(BENCH, "gpu", *SMALL, *flags, expect=status).stderr


def test_turns_continue_one_session(tmp_path, demo_model):
    (tmp_path / "text").write_text("abcdefg")
    flags = ("turns", "-m", demo_model, "-f", tmp_path / "text", "--first", 20, "--later", 5, "-n", 2)
    turns = json.loads(execute("offload-bench", *flags, "--turns", 3, "--json").stdout)
    assert [(turn["context"], turn["prompt_tokens"]) for turn in turns] == [(0, 20), (22, 5), (29, 5)]
    assert "do not fit" in execute("offload-bench", *flags, "-c", 30, expect=2).stderr


@unsanitized
def test_a_bundle_runs_elsewhere_and_fails_without_a_gpu(tmp_path):
    def check(program, *arguments, **settings):
        return subprocess.run([program, *arguments], env=os.environ | settings, capture_output=True, text=True)

    settings = {"BUILD": str(BUILD), "SIMULATED": "1", "TARGET_PYTHON": "none"}
    made = check(ROOT / "bench/gpu-check", "bundle", tmp_path / "made", **settings)
    assert made.returncode == 0, made.stderr
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    assert any(moved.glob("lib/liburing.*")) and any(moved.glob("tests/test-cuda*"))
    flags = " ".join([*SMALL, "--kernel", "F16", "--tokens", "4"])
    done = check(moved / "gpu-check", "kernels", "models", KERNEL_FLAGS=flags)
    assert done.returncode == 0 and done.stdout.endswith("kernels: ok\nmodels: skipped\n"), done.stdout
    failed = check(moved / "gpu-check", "kernels", KERNEL_FLAGS=flags, CUDA_SIM_FAIL="launch:15")
    assert failed.returncode == 1 and failed.stdout.endswith("kernels: FAILED\n")
    absent = check(moved / "gpu-check", CUDA_SIM_DEVICES="0")
    assert absent.returncode == 1 and "no GPU was found" in absent.stderr
