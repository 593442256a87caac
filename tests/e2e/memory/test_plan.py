"""--plan: forecasts for a machine that the flags describe, so that nothing here depends on this machine's speed."""

import json
import random

import pytest
from mock_hub import REPOSITORY, MockHub
from support import BUILD, execute, offload_run

GIB = 1 << 30
SPEEDS = ("--disk-speed", 3, "--ram-speed", 55)
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
MIXTRAL = QWEN3_30B | {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "moe_intermediate_size": None,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "num_experts": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
}


@pytest.fixture
def config(tmp_path):
    def write(settings, **changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({key: value for key, value in (settings | changes).items() if value is not None}))
        return path

    return write


@pytest.fixture
def plan(tmp_path):
    """Returns the plan's JSON, with its text under "text"."""

    def run(model, *flags, program="offload-run", speeds=SPEEDS, **options):
        path = tmp_path / "plan.json"
        result = execute(program, "-m", model, "--plan", *speeds, *flags, "--stats-json", path, **options)
        return json.loads(path.read_text()) | {"text": result.stdout, "notes": result.stderr}

    return run


def rows(report, change):
    return [row for row in report["alternatives"] if row["change"] == change]


def test_a_gpu_that_is_not_here_is_planned_and_forecast(plan, config):
    flags = (config(QWEN3_30B), "--type", "q4_k_m", "--mem", "28G")
    cpu = plan(*flags, "--device", "cpu")
    gpu = plan(*flags, "--vram", "11G", "--gpu-speed", 504)
    # This model's Q4_K_M file has 18.6 GB.
    assert cpu["file_bytes"] == pytest.approx(18.6e9, rel=0.02)
    assert cpu["gpu"] is None and cpu["bottleneck"] == "cpu" and cpu["hit_rate"] == 1
    assert cpu["decode_tok_s"] == pytest.approx(55e9 / cpu["token_weight_bytes"], rel=0.05)
    assert gpu["gpu"]["layers"] == 48 and gpu["gpu"]["vram_bytes"] == 11 * GIB and 0.9 < gpu["gpu"]["hit_rate"] < 1
    assert gpu["decode_tok_s"] > 2 * cpu["decode_tok_s"] and "VRAM budget" in gpu["text"]
    assert plan(*flags, "--vram", "11G", "--gpu-speed", 1000)["decode_tok_s"] > 1.1 * gpu["decode_tok_s"]
    assert "modelled" in plan(*flags, "--vram", "11G", "--device", "cuda:999")["text"]


def test_each_suggestion_is_what_planning_with_it_gives(plan, config):
    flags = (config(QWEN3_30B), "--type", "Q8_0", "--mem", "4G", "--device", "cpu")
    report = plan(*flags)
    assert report["bottleneck"] == "disk" and "bottleneck           the disk" in report["text"]
    for change, flag in {"ram": ("--mem", "8G"), "disk": ("--disk-speed", 7), "type": ("--type", "Q4_K_M")}.items():
        suggested = rows(report, change)[0]["decode_tok_s"]
        assert suggested > report["decode_tok_s"]
        assert suggested == pytest.approx(plan(*flags, *flag)["decode_tok_s"], rel=0.02)


def test_mixtral_has_its_own_curve_and_a_slow_model_is_given_in_seconds(plan, config):
    report = plan(config(MIXTRAL), "--type", "Q4_K_M", "--mem", "16G", "--cache-slots", 64, "--device", "cpu")
    # This is the figure of docs/guide/hit-rates.md for a quarter of the experts.
    assert report["hit_rate_source"] == "measured" and report["hit_rate"] == pytest.approx(0.495, abs=0.005)
    assert report["token_disk_s"] == pytest.approx(0.505 * report["expert_bytes"] / 4 / 3e9, rel=0.01)
    assert f"generation           {1 / report['decode_tok_s']:.1f} seconds a token" in report["text"]


def test_an_unknown_shape_gets_a_range_that_follows_its_routing(plan, config):
    def estimate(**changes):
        settings = QWEN3_30B | {"num_hidden_layers": 10} | changes
        return plan(config(settings), "--mem", "8G", "--cache-slots", 128, "--device", "cpu")

    report = estimate()
    low, high = report["hit_rate_range"]
    assert report["hit_rate_source"] == "shape" and 0.1 < low < report["hit_rate"] < high < 1
    assert report["decode_tok_s_range"][0] < report["decode_tok_s"] < report["decode_tok_s_range"][1]
    assert "estimated from the model's shape" in report["text"]
    assert estimate(num_experts_per_tok=16)["hit_rate"] < report["hit_rate"]
    assert estimate(model_type="qwen2_moe", shared_expert_intermediate_size=768)["hit_rate"] < report["hit_rate"]


def write_trace(path, layers, experts, top_k, seed=0):
    generator = random.Random(seed)
    lines = [f"# offload-trace 1 model=made-up-{seed} layers={layers} experts={experts} top_k={top_k}"]
    for token in range(200):
        # Taking the lower of two draws makes some experts more popular than others.
        draws = [[generator.sample(range(experts), top_k) for _ in range(2)] for _ in range(layers)]
        lines.append("\t".join(["p" if token < 20 else "d", *(",".join(map(str, min(pair))) for pair in draws)]))
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize("policy", ["lfu", "lru"])
def test_a_trace_gives_the_hit_rate_of_offload_bench(plan, config, tmp_path, policy):
    trace = write_trace(tmp_path / "my.trace", 32, 8, 2)
    flags = ("--mem", "64G", "--cache-slots", 77, "--cache-policy", policy, "--device", "cpu", "--trace", trace)
    report = plan(config(MIXTRAL), *flags)
    (replayed,) = json.loads(
        execute("offload-bench", "hits", trace, "--slots", 77, "--policy", policy, "--json").stdout
    )
    assert report["hit_rate_source"] == "trace" and report["hit_rate"] == pytest.approx(replayed["hit_rate"], abs=1e-6)


def test_the_usage_profile_is_used_once_there_is_one(plan, demo_model):
    flags = ("--cache-slots", 12, "--device", "cpu")
    assert plan(demo_model, *flags)["hit_rate_source"] == "shape"
    offload_run("-m", demo_model, "--raw", "-p", "abcdefghijklmnopqrstuvwxyz" * 8 + "0", "-n", 1, *flags)
    report = plan(demo_model, *flags)
    assert report["hit_rate_source"] == "profile" and "usage profile" in report["text"]
    assert [row["quant"] for row in rows(report, "expert_type")][0] == "Q4_K"
    assert plan(demo_model, *flags, "--no-profile")["hit_rate_source"] == "shape"


def test_the_server_plans_with_its_memory_for_requests(plan, demo_model):
    flags = (demo_model, "--mem", "1G", "--device", "cpu")
    served = plan(*flags, program="offload-serve")
    assert served["program_bytes"] > plan(*flags)["program_bytes"] + (32 << 20) and served["decode_tok_s"] > 0


@pytest.mark.parametrize("names", [("Q4_K_M", "F32"), ("Q5_K_M", "F32")])
def test_a_repository_gets_a_row_for_each_quant(plan, demo_model, tmp_path, names):
    """Without a Q4_K_M, a repository has no default model."""
    files = {f"alphabet-{name}.gguf": demo_model.read_bytes() for name in names} | {"alphabet-Q2_K.gguf": b"GGUF" * 9}
    hub = MockHub()
    try:
        hub.publish(files)
        report = plan(f"hf:{REPOSITORY}", "--device", "cpu", env=hub.environment(tmp_path))
        by_address = plan(
            f"{hub.environment(tmp_path)['HF_ENDPOINT']}/{REPOSITORY}", "--device", "cpu", env=hub.environment(tmp_path)
        )
        named = plan(f"hf:{REPOSITORY}:F32", "--device", "cpu", env=hub.environment(tmp_path))
    finally:
        hub.close()
    quants = {row["quant"]: row for row in rows(report, "repository_quant")}
    assert set(quants) == {*names, "Q2_K"} and not rows(named, "repository_quant")
    assert {row["quant"] for row in rows(by_address, "repository_quant")} == set(quants)
    assert quants["F32"]["file_bytes"] == demo_model.stat().st_size
    assert quants["F32"]["decode_tok_s"] == pytest.approx(named["decode_tok_s"])
    assert quants["Q2_K"]["decode_tok_s"] is None and "no forecast for Q2_K" in report["notes"]
    assert not (tmp_path / "hub").exists()


def test_mistakes_are_named_and_inputs_are_kept(config, demo_model, tmp_path):
    path = config(MIXTRAL)
    trace = write_trace(tmp_path / "my.trace", 4, 8, 2)
    before = path.read_text(), trace.read_text()
    for cause, status, flags in [
        ("there is no type 'Q9'", 1, (path, "--plan", "--type", "Q9")),
        ("has weights", 1, (demo_model, "--plan", "--type", "Q4_K_M")),
        ("trace of another model", 1, (path, "--plan", "--trace", trace)),
        ("will not be overwritten", 1, (path, "--plan", "--stats-json", path)),
        ("will not be overwritten", 1, (tmp_path, "--plan", *SPEEDS, "--stats-json", path)),
        ("will not be overwritten", 1, (path, "--plan", "--trace", trace, "--stats-json", trace)),
        ("a speed in GB/s", 2, (path, "--plan", "--disk-speed", 0)),
        ("go with --plan", 2, (demo_model, "-p", "a", "--ram-speed", 50)),
    ]:
        assert cause in offload_run("--mem", "64G", "-m", *flags, expect=status).stderr
    assert (path.read_text(), trace.read_text()) == before


SIMULATOR = "tests/gpu/simulator/offload-run-sim"


@pytest.mark.slow
@pytest.mark.skipif(not (BUILD / SIMULATOR).exists(), reason="this build has no CUDA simulator")
def test_the_self_tests_measurements_replace_the_modelled_ones(plan, demo_model):
    assert plan(demo_model, program=SIMULATOR)["gpu"]["origin"] == "modelled"
    measured = json.loads(execute(SIMULATOR, "--self-test", "--self-test-seconds", 1, "--json").stdout)
    gpu = plan(demo_model, program=SIMULATOR)["gpu"]
    assert gpu["origin"] == "measured" and gpu["bytes_s"] == pytest.approx(measured["costs"]["vram_bytes_s"], rel=1e-3)
