"""bench/gpu-model, and the budgets for what the CUDA back end asks of the driver. No modelled speed has a budget."""

import json
import random
import subprocess
import sys

import pytest
from support import ROOT

# Kernels and host syncs: for one token of a decode case, and for the whole of a prefill.
BUDGETS = {
    "decode_all_hits": (487, 2.1),
    "decode_80_percent": (505, 10),
    "decode_from_disk": (570, 53),
    "prefill_33": (2400, 170),
    "prefill_4096": (7480, 810),
}


def gpu_model(*arguments, expect=0):
    command = [sys.executable, ROOT / "bench/gpu/gpu_model.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == expect, result.stderr
    return result


def figures(trace, cases, *flags):
    return json.loads(gpu_model(trace, "--json", "--decoded", 16, *[f"--case={case}" for case in cases], *flags).stdout)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Routing at Qwen3-30B's shape, in which each token keeps some experts of the one before."""
    rng = random.Random(1)
    layers = [[] for _ in range(48)]
    lines = ["# offload-trace 1 model=made-up layers=48 experts=128 top_k=8"]
    for _ in range(600):
        for layer, before in enumerate(layers):
            chosen = {expert for expert in before if rng.random() < 0.4}
            while len(chosen) < 8:
                chosen.add(int(128 * rng.random() ** 3) * 37 % 128)
            layers[layer] = sorted(chosen)
        lines.append("d\t" + "\t".join(",".join(map(str, chosen)) for chosen in layers))
    path = tmp_path_factory.mktemp("gpu-model") / "made-up.trace"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.slow
def test_counts_keep_to_their_budgets(trace):
    results = figures(trace, BUDGETS)
    assert results["modelled"]
    for case, (kernels, host_syncs) in BUDGETS.items():
        assert results[case]["kernels"] <= kernels, case
        assert results[case]["host_syncs"] <= host_syncs, case
        # A budget that has become generous must be lowered, or it would guard nothing.
        assert results[case]["kernels"] > 0.85 * kernels, case
        busy = [results[case][part] for part in ("kernel_s", "bus_s", "disk_s", "cpu_s")]
        assert max(busy) <= results[case]["seconds"], case
    # Each layer has three inputs with a row for each token, and one with a row for each of its eight experts.
    assert results["prefill_4096"]["encoded_rows"] < 1.02 * 48 * 4096 * (3 + 8)
    assert results["decode_all_hits"]["vram_hit_rate"] == 1
    assert results["decode_80_percent"]["vram_hit_rate"] == pytest.approx(0.8, abs=0.01)
    assert results["decode_from_disk"]["disk_busy"] > 0.1


@pytest.mark.slow
def test_a_long_prompt_reads_no_expert_twice(trace):
    """The experts take 17.6 GB. Chunk by chunk, this prompt would read 48 GB."""
    assert 4e9 < figures(trace, ["prefill_from_disk"])["prefill_from_disk"]["bytes_read"] < 17.6e9


@pytest.mark.slow
def test_constants_come_from_a_self_test_report(trace, tmp_path):
    """With every cost but the bandwidth made tiny, a token takes as long as reading its 1.92 GB of weights."""
    costs = {"launch_s": 1e-9, "shortest_kernel_s": 1e-9, "sync_s": 4e-9, "vram_bytes_s": 1e9, "to_gpu_bytes_s": 1e12}
    rates = [{"kernel": "GEMM", "shape": "Q4_K, 768 x 2048", "tokens": 32, "operations_s": 7e13}]
    report = {"costs": costs, "rates": rates, "processors": 10, "free_vram_bytes": 8 << 30}
    (tmp_path / "report").write_text(json.dumps(report))
    results = figures(trace, ["decode_all_hits"], "--self-test", tmp_path / "report")
    assert results["constants"]["gemm_operations_s"] == 7e13
    assert "attention_operations_s" not in results["measured_constants"]
    assert results["decode_all_hits"]["seconds"] == pytest.approx(1.92, rel=0.06)


def test_bad_requests_are_refused(trace):
    other_model = ROOT / "bench/traces/granite-1b.trace.zst"
    assert "Qwen3-30B has 48, 8 and 128" in gpu_model(other_model, expect=1).stderr
    assert "no case 'decode'" in gpu_model(trace, "--case", "decode", expect=2).stderr
    assert "not a whole report" in gpu_model(trace, "--self-test", trace, expect=1).stderr
