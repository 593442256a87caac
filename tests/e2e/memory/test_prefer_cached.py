"""--prefer-cached trades exactness for fewer misses, and only when it is asked to."""

import json

import numpy as np
import pytest
from server_support import Server, with_tokenizer
from support import BUILD, evaluate, execute, id_list, offload_run

NOTE = "answers will differ"
PROMPT, DECODED = 8, 40


def generate(folder, reference, *flags):
    """Returns the outcome, all the tokens fed, and each one's experts by layer."""
    trace, prompt = folder / "run.trace", reference.tokens[:PROMPT]
    # Sampling keeps a random model from repeating a few tokens, whose experts would all be cached.
    sampling = ("-n", DECODED + 1, "--ignore-eos", "--temp", 5, "--top-k", 0, "--min-p", 0, "--seed", 1)
    settings = ("--kv-type", "f32", "-c", 128, "--prefetch", "off", "--draft", "off", "--cache-slots", 20)
    outcome = evaluate(folder, reference.model, prompt, *sampling, *settings, "--trace-out", trace, *flags)
    return outcome, [*prompt, *map(int, outcome.stdout.split())][:-1], read_routes(trace)


def read_routes(trace):
    lines = [line.split("\t")[1:] for line in trace.read_text().splitlines() if line[0] in "pd"]
    return np.array([[cell.split(",") for cell in line] for line in lines], int)


def exact_routes(folder, reference, tokens):
    evaluate(folder, reference.model, tokens, "--kv-type", "f32", "--trace-out", folder / "exact.trace")
    return read_routes(folder / "exact.trace")


def test_the_default_is_exact_and_says_nothing(tmp_path, recorded):
    reference = recorded("qwen3_moe")
    resident = generate(tmp_path, reference, "--cache-slots", 64)[0]
    for flags in (), ("--prefer-cached", 0):
        outcome = generate(tmp_path, reference, *flags)[0]
        assert np.array_equal(outcome.logits, resident.logits) and NOTE not in outcome.stderr


def test_with_every_expert_cached_the_routes_are_the_exact_ones(tmp_path, recorded):
    reference = recorded("qwen3_moe")
    exact = generate(tmp_path, reference)[0]
    preferring = generate(tmp_path, reference, "--prefer-cached", 1, "--cache-slots", 64, "--preload")[0]
    assert np.array_equal(preferring.logits, exact.logits)


@pytest.mark.parametrize("name", ["qwen3_moe", "minimax_m2", "deepseek_v3", "gpt_oss", "deepseek_v4"])
def test_each_kind_of_router_misses_less_and_reads_the_prompt_exactly(tmp_path, recorded, name):
    """Softmax, sigmoid with a bias, groups, a bias on the logits, and the square root of softplus."""
    reference = recorded(name)
    exact = generate(tmp_path, reference)[0]
    preferring = generate(tmp_path, reference, "--prefer-cached", 1)[0]
    assert preferring.stats["misses"] < 0.9 * exact.stats["misses"] and preferring.stderr.count(NOTE) == 1
    assert np.array_equal(preferring.logits[:PROMPT], exact.logits[:PROMPT])
    assert not np.array_equal(preferring.logits, exact.logits)


def test_the_best_choices_stay_and_a_stronger_preference_replaces_more(tmp_path, recorded):
    """The first layer's router sees the same input as the exact model's, since no expert has run before it."""
    reference, replaced = recorded("qwen3_moe"), []
    for strength in 0.2, 1:
        _, tokens, routes = generate(tmp_path, reference, "--prefer-cached", strength)
        ours, exact = routes[:, 0], exact_routes(tmp_path, reference, tokens)[:, 0]
        assert np.array_equal(ours[:, :2], exact[:, :2])
        replaced.append(sum(len(set(a) - set(b)) for a, b in zip(ours, exact, strict=True)))
    assert 0 < replaced[0] < replaced[1]


def test_a_replacement_comes_from_the_chosen_groups(tmp_path, recorded):
    reference = recorded("deepseek_v3")
    config = json.loads((reference.model / "config.json").read_text())
    groups = generate(tmp_path, reference, "--prefer-cached", 1)[2] // (config["n_routed_experts"] // config["n_group"])
    assert max(len(set(cell)) for token in groups for cell in token) == config["topk_group"]


def test_a_hash_table_is_obeyed(tmp_path, recorded):
    reference = recorded("deepseek_v4")
    _, tokens, routes = generate(tmp_path, reference, "--prefer-cached", 1)
    exact = exact_routes(tmp_path, reference, tokens)
    assert np.array_equal(routes[:, 0], exact[:, 0]) and not np.array_equal(routes, exact)


@pytest.mark.reference
@pytest.mark.slow
def test_the_logits_are_those_of_the_traced_experts_with_their_true_weights(tmp_path, recorded):
    import torch
    import transformers

    reference = recorded("qwen3_moe")
    outcome, tokens, routes = generate(tmp_path, reference, "--prefer-cached", 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(reference.model, dtype=torch.float32)
    for index, layer in enumerate(model.model.layers):

        def route_as_traced(router, inputs, outputs, chosen=torch.tensor(routes[:, index])):  # noqa: B008
            weights = torch.softmax(inputs[0].reshape(len(tokens), -1) @ router.weight.T, -1).gather(1, chosen)
            return outputs[0], weights / weights.sum(-1, keepdim=True) if router.norm_topk_prob else weights, chosen

        layer.mlp.gate.register_forward_hook(route_as_traced)
    with torch.no_grad():
        assert np.abs(model(torch.tensor([tokens])).logits[0].numpy() - outcome.logits).max() < 1e-3


def test_a_dense_model_stays_exact(tmp_path, recorded):
    reference = recorded("llama")
    flags = (tmp_path, reference.model, reference.tokens[:PROMPT], "-n", 8)
    exact, preferring = evaluate(*flags), evaluate(*flags, "--prefer-cached", 1)
    assert np.array_equal(preferring.logits, exact.logits) and NOTE not in preferring.stderr


def test_drafts_are_verified_with_the_preference(tmp_path, recorded):
    """A grammar makes the model copy its prompt, so drafts are accepted whichever experts it uses."""
    reference, text = recorded("qwen3_moe"), "".join(map(chr, range(35, 91)))
    model = with_tokenizer(reference.model, tmp_path / "model")
    flags = ("-m", model, "--raw", "-p", text * 3, "--grammar", f'root ::= "{text * 2}"', "--no-profile", "-c", 512)
    flags += ("--trace-out", tmp_path / "run.trace", "--stats-json", tmp_path / "stats.json", "--cache-slots", 20)
    # A long draft's guesses name every expert of so small a layer, which would leave none to pass over.
    flags += ("--prefetch", "off")
    first_layers = []
    for strength in 0, 1:
        assert offload_run(*flags, "--kv-type", "f32", "--prefer-cached", strength).stdout == text * 2 + "\n"
        assert json.loads((tmp_path / "stats.json").read_text())["accepted_tokens"] > 0
        first_layers.append(read_routes(tmp_path / "run.trace")[:, 0])
    exact, preferring = first_layers
    assert np.array_equal(preferring[:, :2], exact[:, :2]) and not np.array_equal(preferring, exact)


@pytest.mark.parametrize("value", ["-0.1", "1.01", "nan", "much", ""])
def test_a_strength_out_of_range_is_refused(demo_model, value):
    assert "from 0 to 1" in offload_run("-m", demo_model, "-p", "a", "--prefer-cached", value, expect=2).stderr


def test_an_exact_server_never_restores_a_state_that_preferred(tmp_path, recorded):
    model = with_tokenizer(recorded("qwen3_moe").model, tmp_path / "model")
    body = {"prompt": list(range(10, 90)), "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    reused = []
    for strength in 0.5, 0.5, 0, 0:
        flags = ("--state-dir", tmp_path / "states", "-c", 256, "--cache-slots", 20, "--prefer-cached", strength)
        with Server(tmp_path, model, *flags) as server:
            reused.append(server.json("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"])
            assert (NOTE in server.log) == (strength > 0)
    assert reused == [0, 79, 0, 79]


SIMULATOR = "tests/gpu/simulator/offload-run-sim"


@pytest.mark.slow
@pytest.mark.skipif(not (BUILD / SIMULATOR).exists(), reason="this build has no CUDA simulator")
def test_vram_is_preferred_to_ram(tmp_path, recorded):
    reference, report = recorded("qwen3_moe"), tmp_path / "stats.json"
    flags = ("-m", reference.model, "--tokens", id_list(reference.tokens[:PROMPT]), "-c", 64, "-b", 8, "--no-profile")
    flags += ("-n", 30, "--ignore-eos", "--temp", 5, "--top-k", 0, "--min-p", 0, "--seed", 1, "--draft", "off")
    flags += ("--device", "cuda", "--vram", "3M", "--preload", "--stats-json", report)
    ram_hits = []
    for strength in 0, 1:
        execute(SIMULATOR, *flags, "--prefer-cached", strength)
        stats = json.loads(report.read_text())
        assert stats["misses"] == 0 and stats["vram_hits"] > 0
        ram_hits.append(stats["ram_hits"])
    assert ram_hits[1] < 0.9 * ram_hits[0]
