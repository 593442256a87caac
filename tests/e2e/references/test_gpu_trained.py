"""A trained MoE through the CUDA path, with all three tiers evicting, against the CPU.

It runs on a GPU if there is one. The simulator takes minutes, so it stands in only with OFFLOAD_THOROUGH=1.
"""

import json
import os

import pytest
from support import execute, offload_run

pytestmark = pytest.mark.slow

MODEL = ("-m", "hf:ibm-granite/granite-3.1-1b-a400m-instruct", "--no-profile", "-c", 256, "--cache-slots", 48)
PROMPT = (
    "Mercury, Venus, Earth and Mars are the four rocky planets that lie nearest to the Sun. "
    "The four giants that lie beyond them are, in order,"
)
REQUEST = ("--raw", "-p", PROMPT, "-n", 12, "--temp", 0)
ALL_EXPERTS = 24 * 32


@pytest.fixture(scope="module")
def program():
    if offload_run("--self-test", "--self-test-seconds", 1, expect=None).stdout:
        return "offload-run"
    if not os.environ.get("OFFLOAD_THOROUGH"):
        pytest.skip("there is no GPU, and OFFLOAD_THOROUGH=1 would use the simulator")
    return "tests/gpu/simulator/offload-run-sim"


def test_granite_generates_the_cpus_tokens(program, tmp_path):
    on_cpu = offload_run(*MODEL, *REQUEST, "--device", "cpu", timeout=1800)
    # LRU swaps experts between the tiers at every chance.
    tiers = ("--device", "cuda", "--vram", "500M", "--cache-policy", "lru")
    on_gpu = execute(program, *MODEL, *REQUEST, *tiers, "--stats-json", tmp_path / "stats.json", timeout=1800)
    assert on_gpu.stdout == on_cpu.stdout and "Jupiter" in on_gpu.stdout

    stats = json.loads((tmp_path / "stats.json").read_text())
    gpu = stats["gpu"]
    assert gpu["cpu_layers"] == 0 and gpu["head"] and stats["gpu_fallback"] is None
    assert gpu["slots"] + stats["cache_slots"] < ALL_EXPERTS / 4
    assert gpu["prefill"]["uploaded_uses"] > 0 and gpu["prefill"]["spot_checks"] == 1
    # Each tier takes in many times what it holds.
    assert gpu["decode"]["promotions"] > 2 * gpu["slots"] and gpu["decode"]["demotions"] > 0
    assert stats["misses"] > 2 * stats["cache_slots"]
