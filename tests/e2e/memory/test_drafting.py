"""Drafting changes how many passes a reply takes, and nothing else."""

import concurrent.futures
import json

import pytest
import scripted_model
from server_support import Server
from support import QUANTISED, evaluate, offload_run

FAMILIES = [QUANTISED, "gemma4", "deepseek_v3", "glm_moe_dsa", "deepseek_v4", "qwen3_next", "kimi_linear"]


def both_ways(folder, model, tokens, *flags):
    outcomes, traces = [], []
    for draft in "off", "auto":
        trace = folder / f"{draft}.trace"
        outcomes.append(evaluate(folder, model, tokens, "--ignore-eos", "--draft", draft, "--trace-out", trace, *flags))
        traces.append(trace.read_text())
    plain, drafted = outcomes
    assert (drafted.stdout, drafted.logits.tobytes(), traces[1]) == (plain.stdout, plain.logits.tobytes(), traces[0])
    assert plain.stats["drafted_tokens"] == 0
    return drafted.stats


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "sampling", [(), ("--temp", 0.8, "--seed", 5, "--repeat-penalty", 1.1)], ids=["greedy", "seeded"]
)
def test_wrong_drafts_leave_no_trace(tmp_path, recorded, name, sampling):
    """The reply's first token continues a long match in the prompt, and a random model then parts from it."""
    reference = recorded(name)
    flags = ("-n", 40, "-c", 512, "--cache-slots", 16, *sampling)
    text, first, tried = (reference.tokens * 4)[:64], 0, None
    for attempt in range(100):
        prompt, tried = [*text, first, *range(10 + attempt // 2, 70 + attempt // 2), *text], first
        first = int(evaluate(tmp_path, reference.model, prompt, "--ignore-eos", *flags, "-n", 1).stdout)
        if first == tried:
            break
    stats = both_ways(tmp_path, reference.model, prompt, *flags)
    assert stats["drafted_tokens"] > stats["accepted_tokens"]


@pytest.mark.parametrize("limit", [("-n", 150), ("-n", 61), ("-c", 360)])
def test_a_copied_text_is_accepted_up_to_the_limit(tmp_path, demo_model, limit):
    stats = both_ways(tmp_path, demo_model, [*range(256), *range(40)], "-n", 500, *limit)
    assert stats["accepted_tokens"] > stats["generated_tokens"] / 2


def test_a_grammar_cuts_a_draft_short(demo_model, tmp_path):
    alphabet = "abcdefghijklmnopqrstuvwxyz"
    flags = ("--raw", "-p", alphabet * 2 + "a", "--temp", 0, "--grammar", 'root ::= [b-p]{15} "!"')
    result = offload_run("-m", demo_model, *flags, "--stats-json", tmp_path / "stats.json")
    assert result.stdout == alphabet[1:16] + "!\n"
    assert json.loads((tmp_path / "stats.json").read_text())["accepted_tokens"] > 0


def test_the_server_drafts_for_several_replies_at_once(tmp_path):
    model = scripted_model.write_attentive(tmp_path / "model.gguf", yarn=False)
    bodies = [
        {"prompt": prompt * 30, "max_tokens": 200, "temperature": 0, "ignore_eos": True, "logprobs": 2, "stop": stop}
        for prompt, stop in [("ab", []), ("xyz", []), ("q", ["\u0001\u0001"])]
    ]
    replies = {}
    for draft in "off", "auto":
        with Server(tmp_path, model, "--draft", draft, "--parallel", 3, "-c", 2048) as server:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                replies[draft] = list(pool.map(lambda body: server.json("/v1/completions", body)["choices"], bodies))  # noqa: B023
            assert (server.figure("accepted_tokens_total") > 0) == (draft == "auto")
    assert replies["auto"] == replies["off"]


def test_text_that_a_grammar_forces_is_drafted(demo_model, tmp_path):
    text = "Nothing like this is in the prompt."
    flags = ("--raw", "-p", "abc", "--temp", 0, "--grammar", f'root ::= "{text}"')
    result = offload_run("-m", demo_model, *flags, "--stats-json", tmp_path / "stats.json")
    assert result.stdout == text + "\n"
    assert json.loads((tmp_path / "stats.json").read_text())["accepted_tokens"] > len(text) / 2
