"""The published configs get sane plans with no weights at hand, and models of real size run within a budget."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MIB, ROOT, offload_run, shared, unsanitized
from test_budget import PEAK

sys.path.insert(0, str(ROOT / "bench/scripts"))

GIB = 1 << 30
BITS = {"BF16": 16, "FP8": 8, "INT4": 4.5, "FP4": 4.25}
# Counted apart from this project: MoE layers, experts, top-k, and at 4.5 bits a weight the MB of one expert and the GB
# of all else. Then how the experts and the other layers are published.
MODELS = {
    "MiniMax-M2.5": (62, 256, 8, 7.96, 2.3, "FP8", "FP8"),
    "MiniMax-M2.7": (62, 256, 8, 7.96, 2.3, "FP8", "FP8"),
    "Qwen3-235B-A22B": (94, 128, 8, 10.6, 4.5, "BF16", "BF16"),
    "Qwen3-30B-A3B": (48, 128, 8, 2.65, 0.87, "BF16", "BF16"),
    "Qwen3-30B-A3B-FP8": (48, 128, 8, 2.65, 0.87, "FP8", "FP8"),
    "Qwen3-Coder-480B-A35B-Instruct": (62, 160, 8, 26.5, 6.8, "BF16", "BF16"),
    "Qwen3.5-35B-A3B": (40, 256, 8, 1.77, 1.38, "BF16", "BF16"),
    "Qwen3.5-397B-A17B": (60, 512, 10, 7.08, 5.5, "BF16", "BF16"),
    "DeepSeek-V3": (58, 256, 8, 24.8, 9.6, "FP8", "FP8"),
    "DeepSeek-V4-Flash": (43, 256, 6, 14.2, 4.1, "FP4", "FP8"),
    "DeepSeek-V4-Pro": (61, 384, 6, 37.2, 14.4, "FP4", "FP8"),
    "gemma-4-26B-A4B": (30, 128, 8, 3.35, 1.35, "BF16", "BF16"),
    "Meta-Llama-3.1-70B": (0, 0, 0, 0, 39.7, None, "BF16"),
    "Mixtral-8x22B-v0.1": (56, 8, 2, 170, 3.0, "BF16", "BF16"),
    "Kimi-K2-Instruct": (60, 384, 8, 24.8, 6.6, "FP8", "FP8"),
    "Kimi-K2.5": (60, 384, 8, 24.8, 6.6, "INT4", "BF16"),
    "gpt-oss-120b": (36, 128, 4, 14.0, 1.2, "FP4", "BF16"),
    "gpt-oss-20b": (24, 32, 4, 14.0, 1.0, "FP4", "BF16"),
    "GLM-5.2": (75, 256, 8, 21.2, 10.5, "BF16", "BF16"),
}


def config_of(name):
    (path,) = shared("public/configs").glob(f"*--{name}_config.json")
    return path


def plan(model, *flags, **options):
    return offload_run("-m", model, "--plan", "--device", "cpu", *flags, **options)


def size_in(text, pattern):
    number, unit = re.search(pattern.replace("SIZE", r"([\d.]+) ([KMGT])iB"), text).groups()
    return float(number) * 1024 ** ("KMGT".index(unit) + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_from_the_config_alone(tmp_path, name):
    layers, experts, top_k, expert_mb, dense_gb, expert_type, dense_type = MODELS[name]
    shutil.copy(config_of(name), tmp_path / "config.json")
    result = plan(tmp_path, "--mem", "192G")
    assert "no weights" in result.stderr and f"layers in {dense_type}" in result.stderr
    if layers:
        assert f"{expert_type} experts" in result.stderr
        assert f"{layers} of them choosing {top_k} of {experts} experts" in result.stdout
        expected = layers * experts * expert_mb * 1e6 * BITS[expert_type] / 4.5
        assert size_in(result.stdout, "SIZE of experts") == pytest.approx(expected, rel=0.025)
    # The embedding table stays on disk, and the head is never quantised.
    config = json.loads(config_of(name).read_text())
    text = config.get("text_config", config)
    table, tables = text["vocab_size"] * text["hidden_size"], 1 if config.get("tie_word_embeddings") else 2
    expected = (dense_gb * 8e9 / 4.5 - tables * table) * BITS[dense_type] / 8 + 2 * table
    # Experts' biases and the matrices that latent attention derives come on top.
    assert 0.96 * expected < size_in(result.stdout, "dense weights +SIZE") < 1.12 * expected
    assert f"for a context of {min(text['max_position_embeddings'], 65536)} tokens" in result.stdout
    assert "for a chunk of 4096 tokens" in result.stdout


@pytest.mark.slow
def test_the_other_configs_are_planned():
    for path in set(shared("public/configs").iterdir()) - set(map(config_of, MODELS)):
        assert "  generation  " in plan(path, "--mem", "192G").stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_copies_of_the_routers_take_only_memory_that_can_be_spared():
    config = config_of("Qwen3-30B-A3B")

    def extra_dense_mebibytes(*flags):
        texts = [plan(config, *flags, "--prefetch", mode).stdout for mode in ("auto", "off")]
        assert len({tuple(re.findall(r"for a (?:context|chunk) of \d+", text)) for text in texts}) == 1
        return (size_in(texts[0], "dense weights +SIZE") - size_in(texts[1], "dense weights +SIZE")) / MIB

    # The plan gives hundredths of a GiB.
    assert extra_dense_mebibytes("--mem", "16G") == pytest.approx(48 * 128 * 2048 * 34 / 32 / MIB, abs=10)
    assert extra_dense_mebibytes("--mem", "3G") == extra_dense_mebibytes("--mem", "192G") == 0
    # A budget with 4 MiB left over: too little for the copies, and enough for the process to vary.
    left_over = size_in(plan(config, "--mem", "16G", "--prefetch", "off").stdout, "not needed +SIZE")
    budget = f"{(16 * GIB - left_over) / MIB + 4:.0f}M"
    most = re.search(r"up to (\d+) slots", plan(config, "--mem", budget, "--prefetch", "off").stdout)[1]
    assert extra_dense_mebibytes("--mem", budget, "--cache-slots", most) == 0


def test_a_config_alone_cannot_run_and_a_senseless_one_is_refused(tmp_path):
    config = json.loads(config_of("DeepSeek-V4-Flash").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "model.safetensors" in offload_run("-m", tmp_path, "--tokens", 1, expect=1).stderr
    assert "the least that works is --mem" in plan(tmp_path, "--mem", "4G", expect=1).stderr
    changes = {
        "quantization_config": {"quantization_config": {"quant_method": "awq"}},
        "2^37": {"hidden_size": 1 << 22},
        "512 caches and recurrent states": {"num_hidden_layers": 103, "compress_ratios": [4] * 103},
    }
    for cause, change in changes.items():
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert cause in plan(tmp_path, expect=1).stderr


def check_hollow_run(model, file, gibibytes, least_size):
    from hollow_models import ANSWER, PROMPT

    try:
        assert file.stat().st_size > least_size and file.stat().st_blocks * 512 < 64 * MIB
        logits = file.with_name("logits.f32")
        flags = ("--temp", 0, "--no-profile", "--device", "cpu", "--mem", f"{gibibytes}G", "--logits-out", logits)
        result = offload_run("-m", model, "--tokens", PROMPT, "-n", 3, *flags, under=[sys.executable, "-S", "-c", PEAK])
    finally:
        file.unlink()
    assert np.fromfile(logits, "<f4").reshape(3, -1).argmax(axis=1).tolist() == [ANSWER] * 3
    peak = result.stdout.split()[-1]
    assert 0.8 * gibibytes * GIB < int(peak) << 10 <= gibibytes * GIB


def need_memory(gibibytes):
    available = int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    if available < (gibibytes + 1) * GIB:
        pytest.skip(f"less than {gibibytes + 1} GiB of memory is free")


@unsanitized
@pytest.mark.thorough
def test_deepseek_v4_flash_runs_in_12_gib(tmp_path):
    from hollow_models import DeepSeekV4

    need_memory(12)
    DeepSeekV4(json.loads(config_of("DeepSeek-V4-Flash").read_text())).write(tmp_path)
    check_hollow_run(tmp_path, tmp_path / "model.safetensors", 12, 150e9)


@unsanitized
def test_kimi_linear_runs_in_3_gib(tmp_path):
    from hollow_models import write_kimi_linear

    need_memory(3)
    write_kimi_linear(tmp_path / "model.gguf")
    check_hollow_run(tmp_path / "model.gguf", tmp_path / "model.gguf", 3, 27e9)
