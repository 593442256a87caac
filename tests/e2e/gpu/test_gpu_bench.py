"""The GPU's benchmarks and its hardware check, with the simulator as that GPU. Its clock measures nothing."""

import json
import os
import re
import subprocess
import tarfile

import pytest
from support import BUILD, MIB, ROOT, execute, shared, unsanitized

BENCH = "tests/gpu/simulator/offload-bench-sim"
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


def gpu_check(program, *arguments, **settings):
    environment = os.environ | {"BUILD": str(BUILD)} | {name: str(value) for name, value in settings.items()}
    return subprocess.run([program, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.reference
@unsanitized
def test_the_bundle_fits_in_an_upload_and_git_ignores_it(tmp_path):
    if not (BUILD / "kernels/cuda/gpu.o").exists():
        pytest.skip("this build has no CUDA")
    shared("fixtures")
    archive = tmp_path / "kit.tar.xz"
    made = gpu_check(ROOT / "bench/gpu-check", "bundle", archive)
    assert made.returncode == 0, made.stderr
    assert archive.stat().st_size < 40 * MIB
    with tarfile.open(archive) as packed:
        assert {"gpu-check/routes.trace", "gpu-check/tests/test-cuda", "gpu-check/shared/fixtures"} <= set(
            packed.getnames()
        )

    default = re.search(r"write the archive \((.*)\)", gpu_check(ROOT / "bench/gpu-check", "--help").stdout)[1]
    assert subprocess.run(["git", "check-ignore", "--quiet", default], cwd=ROOT).returncode == 0


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """The simulated bundle, unpacked somewhere else."""
    folder = tmp_path_factory.mktemp("kit")
    made = gpu_check(ROOT / "bench/gpu-check", "bundle", folder / "kit.tar.xz", SIMULATED=1)
    assert made.returncode == 0, made.stderr
    subprocess.run(["tar", "xf", "kit.tar.xz"], cwd=folder, check=True)
    assert any(folder.glob("gpu-check/lib/liburing.*"))
    return folder / "gpu-check/gpu-check"


@pytest.mark.reference
@unsanitized
@pytest.mark.thorough
def test_the_kit_runs_each_test_alone_and_writes_its_results(kit, tmp_path):
    done = gpu_check(kit, "tests", "calibration", OUT=tmp_path, TESTS="every_sc*", TIMED_SECONDS=1, CUDA_SIM_VRAM=3e8)
    assert done.returncode == 0 and done.stdout.endswith("tests: ok\ncalibration: ok\n"), done.stdout
    assert "  2 ok\n" in done.stdout and (tmp_path / "summary.txt").read_text() == done.stdout
    assert (tmp_path / "tests.log").read_text().count("[ RUN      ]") == 2
    assert json.loads((tmp_path / "self-test.json").read_text())["passed"]


@pytest.mark.reference
@unsanitized
def test_a_crash_or_a_time_limit_stops_no_later_stage(kit, tmp_path, demo_model):
    broken = {"CUDA_SIM_KERNEL": "route_tokens", "CUDA_SIM_FAIL": "crash:1"}
    counts = {"MODEL": demo_model, "PROMPT": 2, "DECODED": 1}
    done = gpu_check(kit, "cpu", "tests", OUT=tmp_path, TESTS="every_sc*", **broken, **counts)
    assert done.returncode == 1 and "FAILED: every_scoring_at_ragged_sizes" in done.stdout
    assert "1 ok" in done.stdout
    # The demo model does not know the benchmark's text, which must show.
    assert "-t 1: prefill" in done.stdout and "THE TEXT IS WRONG" in done.stdout
    assert not json.loads((tmp_path / "results.jsonl").read_text().splitlines()[0])["right_text"]

    late = gpu_check(kit, "calibration", "cpu", OUT=tmp_path, TIME_FACTOR=0.02, **counts)
    assert late.returncode == 1 and "calibration: TIMED OUT" in late.stdout and "-t 1: prefill" in late.stdout


@pytest.mark.reference
@unsanitized
def test_the_kit_fails_without_a_gpu(kit, tmp_path):
    absent = gpu_check(kit, OUT=tmp_path, CUDA_SIM_DEVICES=0)
    assert absent.returncode == 1 and "nothing was checked" in absent.stdout and "no GPU was found" in absent.stdout
