"""The memory budget holds, is put to use, and is refused with what would work."""

import json
import os
import re
import sys

import gguf
import numpy as np
import pytest
from gguf_output import finish
from support import BUILD, MIB, id_list, offload_run, unsanitized

pytestmark = unsanitized

LAYERS, EXPERTS, WIDTH, VOCAB = 8, 48, 512, 4096
# A child's peak starts from its parent's, so the kernel is asked through a parent that is small.
PEAK = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """About 250 MB of experts, in two sizes."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("budget") / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    counts = {"block_count": LAYERS, "context_length": 32768, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    counts |= {"attention.head_count": 8, "expert_count": EXPERTS, "expert_used_count": 4}
    for key, value in counts.items():
        writer.add_uint32(f"llama.{key}", value)

    def add(name, rows, kind=gguf.GGMLQuantizationType.Q8_0, stack=()):
        blocks = gguf.quantize(rng.standard_normal((rows, WIDTH), np.float32) / WIDTH**0.5, kind)
        writer.add_tensor(f"{name}.weight", np.tile(blocks, (*stack, 1, 1)), raw_dtype=kind)

    for name in ["output_norm", *(f"blk.{i}.{part}_norm" for i in range(LAYERS) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    add("token_embd", VOCAB)
    add("output", VOCAB)
    for layer in range(LAYERS):
        for part in ("q", "k", "v", "output"):
            add(f"blk.{layer}.attn_{part}", WIDTH)
        add(f"blk.{layer}.ffn_gate_inp", EXPERTS)
        kind = gguf.GGMLQuantizationType.Q8_0 if layer % 2 else gguf.GGMLQuantizationType.Q4_0
        for part in ("gate", "up", "down"):
            add(f"blk.{layer}.ffn_{part}_exps", WIDTH, kind, (EXPERTS,))
    finish(writer)
    yield path
    path.unlink()


def run(model, length, *flags, **options):
    return offload_run("-m", model, "--tokens", id_list(range(length)), "--no-profile", "--seed", 1, *flags, **options)


def peak_of(model, length, *flags):
    return int(run(model, length, *flags, under=[sys.executable, "-S", "-c", PEAK]).stdout.split()[-1]) << 10


@pytest.mark.parametrize(
    "budget, length, flags",
    [
        (96, 8, ()),
        (96, 1200, ("--logits-out", os.devnull)),
        (160, 300, ("--io", "threads", "-t", 5)),
        (160, 1, ("--preload",)),
    ],
)
def test_the_budget_holds_and_is_used(model, tmp_path, budget, length, flags):
    stats = tmp_path / "stats.json"
    peak = peak_of(model, length, "--mem", f"{budget}M", "-n", 48, "--temp", 5, "--stats-json", stats, *flags)
    assert 0.85 * budget * MIB <= peak <= budget * MIB
    assert json.loads(stats.read_text())["peak_rss_bytes"] == pytest.approx(peak, abs=2 * MIB)


@pytest.mark.parametrize("flags, length", [((), 200), (("-c", 700, "-b", 600), 690)])
def test_the_least_budget_that_is_named_works(model, flags, length):
    refusal = run(model, length, "--mem", "5M", *flags, expect=1).stderr
    least = int(re.search(r"least that works is --mem (\d+)M", refusal)[1])
    assert peak_of(model, length, "--mem", f"{least}M", "-n", 8, *flags) <= least * MIB
    run(model, length, "--mem", f"{least - 4}M", *flags, expect=1)


def test_slot_counts_are_refused_with_their_range_or_clamped(model, tmp_path):
    for slots in (0, 3):
        assert "from 4 to 384" in run(model, 1, "--cache-slots", slots, expect=1).stderr
    most = int(re.search(r"from 4 to (\d+)", run(model, 1, "--cache-slots", 300, "--mem", "96M", expect=1).stderr)[1])
    assert peak_of(model, 100, "--cache-slots", most - 2, "--mem", "96M", "-n", 8) <= 96 * MIB
    run(model, 1, "--cache-slots", 100000, "-n", 0, "--stats-json", tmp_path / "stats.json")
    assert json.loads((tmp_path / "stats.json").read_text())["cache_slots"] == LAYERS * EXPERTS


def test_few_slots_take_little_memory_whatever_the_budget(model):
    assert peak_of(model, 40, "--cache-slots", 16, "--mem", "2G", "-n", 16) < 64 * MIB


def test_the_default_context_takes_a_quarter_at_most(model):
    context = int(re.search(r"context: (\d+) tokens", run(model, 1, "--mem", "160M", "-n", 0).stderr)[1])
    assert 0.75 * 40 * MIB < context * LAYERS * 2 * WIDTH * 2 <= 40 * MIB


def test_the_token_loop_allocates_nothing(model):
    environment = os.environ | {"LD_PRELOAD": str(BUILD / "tests/drivers/libcount-allocations.so")}
    flags = ("--mem", "96M", "--top-k", 0, "--repeat-penalty", 1.1, "--trace-out", os.devnull)
    short, long = (run(model, 10, "-n", n, *flags, env=environment).stderr.splitlines()[-1] for n in (3, 150))
    assert short == long and short.startswith("allocations: ")


def test_the_plan_adds_up_to_the_budget(model):
    text = offload_run("-m", model, "--plan", "--mem", "160M").stdout
    parts = re.findall(
        r"^  (?:program|dense weights|KV cache|scratch|expert slots|not needed) +([\d.]+) (\w+)", text, re.M
    )
    units = {"bytes": 1, "KiB": 1024, "MiB": MIB}
    assert len(parts) == 6 and sum(float(size) * units[unit] for size, unit in parts) / MIB == pytest.approx(
        160, abs=0.4
    )
    for words in ("hit rate", "disk measured at", "generation", "500-token prompt", "20,000-token prompt"):
        assert words in text
