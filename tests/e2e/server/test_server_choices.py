"""Several choices and prompts in one request, prompts that are only computed, and prompts that are scored."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scripted_model
from server_support import Server, user, wait_until, with_tokenizer

SAMPLED = {"max_tokens": 12, "temperature": 30, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
SCORED = {"echo": True, "logprobs": 1, "max_tokens": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    with Server(folder, scripted_model.write(folder / "scripted.gguf"), "-c", 2048, "--queue", 0) as running:
        yield running


def texts(response):
    assert [choice["index"] for choice in response["choices"]] == list(range(len(response["choices"])))
    return [choice["text"] for choice in response["choices"]]


def test_each_choice_is_what_its_prompt_and_seed_give_alone(server):
    prompts = ["One", list(b"Three")]
    together = server.json("/v1/completions", SAMPLED | {"prompt": prompts, "n": 3, "seed": 7})
    alone = [
        texts(server.json("/v1/completions", SAMPLED | {"prompt": prompt, "seed": seed}))[0]
        for prompt in prompts
        for seed in (7, 8, 9)
    ]
    assert texts(together) == alone and len(set(alone[:3])) == 3
    assert (together["usage"]["prompt_tokens"], together["usage"]["completion_tokens"]) == (8, 6 * 12)


def test_the_sdk_assembles_streamed_choices(server):
    options = {"model": "any", "messages": [user("Hi")], "n": 2, "extra_body": scripted_model.choose("think")}
    whole = server.openai.chat.completions.create(**options)
    with server.openai.chat.completions.stream(stream_options={"include_usage": True}, **options) as events:
        streamed = events.until_done().current_completion_snapshot
    for reply in (whole, streamed):
        said = [(choice.index, choice.message.content, choice.finish_reason) for choice in reply.choices]
        assert said == [(0, "It is four.", "stop"), (1, "It is four.", "stop")]
        assert reply.usage.completion_tokens == 12


def test_a_client_that_leaves_between_choices_frees_its_place(server):
    connection = server.send("/v1/completions", {"prompt": ["a"] * 2000, "n": 100, "stream": True})
    connection.getresponse().readline()
    assert server.request("/v1/completions", {"prompt": "b"}).status == 429
    connection.close()
    wait_until(lambda: server.request("/v1/completions", {"prompt": "b"}).status == 200)


def test_a_limit_of_zero_warms_the_prefix(server):
    system = {"role": "system", "content": "Long instructions. " * 10}
    warmed = server.json("/v1/chat/completions", {"messages": [system, user("?")], "max_tokens": 0})
    assert (warmed["choices"][0]["message"]["content"], warmed["choices"][0]["finish_reason"]) == ("", "length")
    assert warmed["usage"]["completion_tokens"] == 0
    later = server.json("/v1/messages", {"messages": [user("Hi")], "system": system["content"], "max_tokens": 0})
    assert later["usage"]["cache_read_input_tokens"] > len(system["content"]) and later["content"] == []


def test_echo_begins_with_the_prompt(server):
    body = {"prompt": "aéb", "echo": True, "logprobs": 0, "max_tokens": 2}
    choice = server.json("/v1/completions", body)["choices"][0]
    assert choice["text"] == "aébHello the"
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2, 3, 6]
    lines = server.request("/v1/completions", body | {"stream": True}).text.splitlines()
    parts = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(part["text"] for part in parts) == choice["text"]
    values = [value for part in parts if part["logprobs"] for value in part["logprobs"]["token_logprobs"]]
    assert values == choice["logprobs"]["token_logprobs"]


def test_an_echo_lists_an_end_token_since_lm_eval_drops_the_last_entry(server):
    last_of_the_script = 261
    choice = server.json("/v1/completions", SCORED | {"prompt": [97, last_of_the_script], "max_tokens": 1})["choices"][
        0
    ]
    assert choice["logprobs"]["tokens"] == ["a", "ld.", "<|im_end|>"]


def test_long_scores_of_several_prompts_are_whole(server):
    choices = server.json("/v1/completions", SCORED | {"prompt": ["x" * 2000, "y" * 1500], "logprobs": 3})["choices"]
    assert [{len(column) for column in choice["logprobs"].values()} for choice in choices] == [{2000}, {1500}]


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_echoed_log_probabilities_are_those_of_transformers(tmp_path, recorded_model, family):
    reference = recorded_model(family)
    tokens = reference.tokens
    logits = reference.logits[:-1].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    model = with_tokenizer(reference.model, tmp_path / "model")
    # The context holds only one of the prompts, so those that are sent together have to take turns.
    with Server(tmp_path, model, "-b", 5, "--kv-type", "f32", "-np", 2, "-c", len(tokens) + 8) as server:

        def score(_=None):
            return server.json("/v1/completions", SCORED | {"prompt": tokens})["choices"][0]["logprobs"]

        scores = score()
        server.json("/v1/completions", {"prompt": tokens, "max_tokens": 1})
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(score, range(2))) == [scores, scores], "a cached prefix changed the scores"
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(expected[np.arange(len(expected)), tokens[1:]], abs=1e-3)
    assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(expected.max(axis=1), abs=1e-3)
