"""Paging changes no answer, and is counted truthfully."""

import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
from fault_support import restricted
from support import QUANTISED, RECORDED, evaluate, execute, id_list, offload_run

DENSE = ["llama", "muse_glimmer", "qwen3", "qwen3_5"]
GENERATE = ("-n", 24, "-b", 40)
SETTINGS = [
    ("--cache-slots", 4, "--prefetch", "on", "-t", 3),
    ("--cache-slots", 4, "--prefetch", "off", "--cache-policy", "lru", "--io", "threads"),
    ("--cache-slots", 5, "--prefetch", "on", "--cache-policy", "lru", "-t", 2),
    ("--cache-slots", 11, "--prefetch", "auto", "--io", "threads", "-t", 7),
    ("--cache-slots", 9, "--preload", "-t", 2),
]


def read_trace(path):
    header, *lines = path.read_text().splitlines()
    rows = [line.split("\t") for line in lines]
    routes = np.array([[cell.split(",") for cell in row[1:]] for row in rows], dtype=int)
    return header, "".join(row[0] for row in rows), routes


def check_settings(tmp_path, reference):
    baseline = evaluate(tmp_path, reference.model, reference.tokens, *GENERATE, "--preload", "-t", 1)
    assert baseline.stats["hit_rate"] == 1 and baseline.stats["prefill_bytes_read"] == 0
    for flags in SETTINGS:
        outcome = evaluate(tmp_path, reference.model, reference.tokens, *GENERATE, *flags)
        assert outcome.stats["misses"] > 0
        assert outcome.logits.tobytes() == baseline.logits.tobytes(), flags


@pytest.mark.threaded
@pytest.mark.parametrize("name", [QUANTISED, "qwen2_moe", "granitemoe"])
def test_logits_are_bit_identical(tmp_path, recorded_gguf, name):
    check_settings(tmp_path, recorded_gguf(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECORDED if name not in DENSE])
def test_logits_are_bit_identical_in_every_family(tmp_path, recorded_model, name):
    check_settings(tmp_path, recorded_model(name))


@pytest.mark.parametrize(
    "restriction, note, field, value",
    [("uring", "io_uring is unavailable", "io", "threads"), ("direct", "O_DIRECT", "direct_io", False)],
)
def test_fallbacks_are_said_once_and_change_nothing(tmp_path, recorded_gguf, restriction, note, field, value):
    reference = recorded_gguf(QUANTISED)
    under = restricted(restriction)
    arguments = (tmp_path, reference.model, reference.tokens, *GENERATE, "--cache-slots", 3)
    outcome = evaluate(*arguments, under=under)
    assert outcome.stderr.count(note) == 1 and outcome.stats[field] == value
    assert outcome.logits.tobytes() == evaluate(*arguments).logits.tobytes()
    if restriction == "uring":
        refused = offload_run("-m", reference.model, "--tokens", 1, "--io", "uring", under=under, expect=1)
        assert "--io threads" in refused.stderr


@pytest.mark.parametrize("prefetch", ["on", "off"])
def test_each_use_is_counted_once(tmp_path, recorded_gguf, prefetch):
    reference = recorded_gguf("olmoe")
    trace = tmp_path / "run.trace"
    flags = ("--cache-slots", 14, "--prefetch", prefetch, "--trace-out", trace)
    stats = evaluate(tmp_path, reference.model, reference.tokens, *GENERATE, *flags).stats
    _, phases, routes = read_trace(trace)
    assert phases == "p" * 96 + "d" * 23
    uses = stats["hits"] + stats["prefetched"] + stats["misses"]
    assert uses == routes[96:].size
    assert stats["hit_rate"] == pytest.approx(stats["hits"] / uses)
    assert (stats["prefetched"] > 0) == (stats["prefetch_recall"] > 0) == (prefetch == "on")


@pytest.mark.parametrize("chunk", [96, 8])
def test_prefill_reads_each_expert_once_a_chunk(tmp_path, recorded_gguf, chunk):
    reference = recorded_gguf("mixtral")
    trace = tmp_path / "run.trace"
    reader = gguf.GGUFReader(reference.model)
    top_k, experts = (reader.fields[f"llama.expert_{key}"].contents() for key in ("used_count", "count"))
    expert_bytes = sum(t.n_bytes for t in reader.tensors if t.name.startswith("blk.0.") and "exps" in t.name) // experts
    flags = ("-b", chunk, "--cache-slots", top_k, "--prefetch", "off", "--trace-out", trace)
    stats = evaluate(tmp_path, reference.model, reference.tokens, *flags).stats
    _, _, routes = read_trace(trace)
    used = sum(len(np.unique(layer)) for part in np.split(routes, 96 // chunk) for layer in part.swapaxes(0, 1))
    assert (used - top_k * 96 // chunk) * expert_bytes <= stats["prefill_bytes_read"] <= used * expert_bytes


def test_the_trace_is_the_routing_of_transformers(tmp_path, tiny_model):
    import torch
    import transformers

    reference = tiny_model("qwen3_moe", 102)
    evaluate(tmp_path, reference.model, reference.tokens, "--kv-type", "f32", "--trace-out", tmp_path / "run.trace")
    model = transformers.AutoModelForCausalLM.from_pretrained(reference.model)
    with torch.no_grad():
        scores = torch.stack(model(torch.tensor([reference.tokens]), output_router_logits=True).router_logits, dim=1)
    header, _, routes = read_trace(tmp_path / "run.trace")
    _, layers, experts = scores.shape
    top_k = model.config.num_experts_per_tok
    assert header.startswith(f"# offload-trace 2 model=qwen3_moe layers={layers} experts={experts} top_k={top_k} ")
    assert np.array_equal(routes, scores.topk(top_k).indices.numpy())


def test_recall_is_that_of_the_routers_of_transformers_applied_early(tmp_path, tiny_model):
    import torch
    import transformers

    reference = tiny_model("qwen3_moe", 102)
    model = transformers.AutoModelForCausalLM.from_pretrained(reference.model)
    top_k = model.config.num_experts_per_tok
    # With so few slots every use is a miss.
    flags = ("-n", 90, "--ignore-eos", "--cache-slots", top_k, "--cache-policy", "lru", "--prefetch", "on")
    outcome = evaluate(tmp_path, reference.model, reference.tokens[:1], *flags, "--trace-out", tmp_path / "run.trace")
    tokens = torch.tensor([[*reference.tokens[:1], *map(int, outcome.stdout.split()[:-1])]])

    # The first layer is guessed from the embedding, and each other from the input of the MoE layer before it.
    streams, layers = [], model.model.layers
    for norm in (layers[0].input_layernorm, *(layer.post_attention_layernorm for layer in layers[:-1])):
        norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0]))
    with torch.no_grad():
        model(tokens)
        scores = [
            layer.post_attention_layernorm.forward(stream) @ layer.mlp.gate.weight.T
            for layer, stream in zip(layers, streams, strict=True)
        ]
    guesses = torch.stack(scores, dim=1).topk(top_k).indices.numpy()[1:]
    routes = read_trace(tmp_path / "run.trace")[2][1:]
    expected = (guesses[..., None] == routes[..., None, :]).any(axis=-1).mean()
    assert outcome.stats["hits"] == 0 and outcome.stats["prefetch_recall"] == pytest.approx(expected, abs=0.01)


def test_the_harness_and_the_read_replay_repeat_the_runtime(tmp_path, recorded_gguf):
    reference = recorded_gguf("olmoe")
    trace = tmp_path / "run.trace"
    cache = ("--cache-slots", 25, "--cache-policy", "lru", "-b", 1)
    flags = ("-n", 60, "--prefetch", "off", "--trace-out", trace)
    stats = evaluate(tmp_path, reference.model, reference.tokens[:20], *flags, *cache).stats
    (row,) = json.loads(execute("offload-bench", "hits", trace, "--slots", 25, "--policy", "lru", "--json").stdout)
    assert 0 < stats["hit_rate"] == pytest.approx(row["hit_rate"], abs=1e-4)
    replay = json.loads(execute("offload-bench", "disk", reference.model, "--replay", trace, *cache, "--json").stdout)
    assert replay["decode"]["bytes_read"] == stats["decode_bytes_read"]
    assert replay["prefill"]["bytes_read"] == stats["prefill_bytes_read"]


@pytest.mark.threaded
def test_the_profile_warms_the_next_run(tmp_path, recorded_gguf):
    reference = recorded_gguf("olmoe")
    profiles = Path(os.environ["XDG_CACHE_HOME"]) / "offload"

    def run(*flags):
        prompt = ("--tokens", id_list(reference.tokens[:1]), "-n", 3, "--temp", 0, "--prefetch", "off")
        output = ("--cache-slots", 36, "--stats-json", tmp_path / "stats.json")
        result = offload_run("-m", reference.model, *prompt, *output, *flags)
        return result.stdout, json.loads((tmp_path / "stats.json").read_text())["hit_rate"]

    def assert_unguided(*flags):
        """The exact rate can differ by a hit between two such runs."""
        said, hit_rate = run(*flags)
        assert said == text and hit_rate < 1

    text, unguided = run("--no-profile", "--preload")
    assert not profiles.exists() and unguided < 1
    assert run()[0] == text
    (profile,) = profiles.iterdir()
    assert run("--preload") == (text, 1)
    assert run()[0] == text
    assert_unguided("--no-profile", "--preload")
    profile.write_bytes(profile.read_bytes()[:-9])
    assert_unguided("--preload")
