"""What the server has in llama.cpp's shapes: timings, prompt progress and its own routes."""

import json

import pytest
import scripted_model
from scripted_model import END, choose
from server_support import Server, user

HELLO = "Hello there, world."
TIMINGS = {"cache_n"} | {
    f"{phase}_{figure}" for phase in ("prompt", "predicted") for figure in ("n", "ms", "per_token_ms", "per_second")
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


@pytest.fixture(scope="module")
def server(model):
    with Server(model.parent, model, "-c", 2048, "-b", 64) as running:
        yield running


def chunks(server, path, body):
    lines = server.request(path, body | {"stream": True}).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def test_timings_agree_with_usage(server):
    body = {"messages": [user("How long did it take?")]}
    for again in (False, True):
        whole = server.json("/v1/chat/completions", body)
        timings, usage = whole["timings"], whole["usage"]
        assert set(timings) == TIMINGS
        assert timings["cache_n"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert timings["cache_n"] + timings["prompt_n"] == usage["prompt_tokens"]
        assert (timings["prompt_n"] == 1) == again
        assert timings["predicted_n"] == usage["completion_tokens"] == 5
        assert timings["prompt_per_second"] == pytest.approx(1000 * timings["prompt_n"] / timings["prompt_ms"])
        assert timings["predicted_per_second"] == pytest.approx(1000 * 4 / timings["predicted_ms"])


def test_timings_in_a_stream(server):
    body = {"messages": [user("Hi")]}
    *earlier, last = chunks(server, "/v1/chat/completions", body)
    assert set(last["timings"]) == TIMINGS
    assert not any("timings" in chunk or "prompt_progress" in chunk for chunk in earlier)
    each = chunks(server, "/v1/chat/completions", body | {"timings_per_token": True})
    counts = [chunk["timings"]["predicted_n"] for chunk in each if chunk["choices"][0]["delta"].get("content")]
    assert counts == [1, 2, 3, 4]


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_prompt_progress_runs_from_the_cache_to_the_total(server, path):
    known = path * 4
    server.json(path, {"prompt": known + "."})
    sent = chunks(server, path, {"prompt": known + "x" * 300, "return_progress": True})
    reports = [chunk["prompt_progress"] for chunk in sent if "prompt_progress" in chunk]
    assert all(set(report) == {"total", "cache", "processed", "time_ms"} for report in reports)
    assert {(report["cache"], report["total"]) for report in reports} == {(len(known), len(known) + 300)}
    processed = [report["processed"] for report in reports]
    assert processed == sorted(set(processed))
    assert (processed[0], processed[-1]) == (len(known), len(known) + 300)


def test_completion(server):
    whole = server.json("/completion", {"prompt": "Hi", "return_tokens": True, "n_probs": 2, "temperature": 0})
    expected = {"content": HELLO, "stop": True, "stop_type": "eos", "stopping_word": "", "truncated": False}
    expected |= {"prompt": "Hi", "tokens_evaluated": 2, "tokens_predicted": 5, "tokens": [258, 259, 260, 261, END]}
    assert {name: whole[name] for name in expected} == expected
    assert set(whole["timings"]) == TIMINGS and whole["generation_settings"]["temperature"] == 0
    first = whole["completion_probabilities"][0]
    assert (first["id"], first["token"], first["bytes"]) == (258, "Hel", list(b"Hel"))
    assert [entry["id"] for entry in first["top_logprobs"]] == [258, 262]

    stopped = server.json("/completion", {"prompt": "Hi", "stop": [", w"]})
    assert (stopped["content"], stopped["stop_type"], stopped["stopping_word"]) == ("Hello there", "word", ", w")
    cut = server.json("/completion", {"prompt": "Hi", "n_predict": 1})
    assert (cut["content"], cut["stop_type"], cut["tokens"]) == ("Hel", "limit", [])


def test_completion_streams(server):
    sent = chunks(server, "/completion", {"prompt": "Hi"} | choose("split character"))
    assert "".join(chunk["content"] for chunk in sent) == "café 🙂!"
    assert [chunk["stop"] for chunk in sent] == [False] * (len(sent) - 1) + [True]
    assert sum(len(chunk["tokens"]) for chunk in sent) == sent[-1]["tokens_predicted"] == 4


def test_completion_of_several_prompts_is_an_array(server):
    results = server.json("/completion", {"prompt": ["a", [ord("b"), "c"]], "n_cmpl": 2})
    assert [(result["index"], result["prompt"]) for result in results] == [(0, "a"), (1, "a"), (2, "bc"), (3, "bc")]


def test_completion_words_errors_as_llama_cpp_does(server):
    error = server.json("/completion", {"prompt": "x" * 3000}, expect=400)["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")


def test_tokenize_and_detokenize(server):
    text = "é<|im_end|>"
    assert server.json("/tokenize", {"content": text}) == {"tokens": [0xC3, 0xA9, END]}
    assert server.json("/tokenize", {"content": text, "parse_special": False}) == {"tokens": list(text.encode())}
    pieces = [{"id": 0xC3, "piece": [0xC3]}, {"id": 0xA9, "piece": [0xA9]}, {"id": END, "piece": "<|im_end|>"}]
    assert server.json("/tokenize", {"content": text, "with_pieces": True}) == {"tokens": pieces}
    assert server.json("/detokenize", {"tokens": [0xC3, 0xA9, END]}) == {"content": text}
    longer_than_the_context = "ab " * 20_000
    assert (
        bytes(server.json("/tokenize", {"content": longer_than_the_context})["tokens"]).decode()
        == longer_than_the_context
    )
    assert "'content'" in server.json("/tokenize", {}, expect=400)["error"]["message"]
    assert "from 0 to 319" in server.json("/detokenize", {"tokens": [320]}, expect=400)["error"]["message"]


def test_apply_template_shows_only_what_the_client_sent(server):
    question = user("Two and two?")
    server.json("/v1/chat/completions", {"messages": [question]} | choose("think"))
    messages = [question, {"role": "assistant", "content": "It is four."}, user("Sure?")]
    turns = "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages)
    assert server.json("/apply-template", {"messages": messages}) == {"prompt": turns + "<|im_start|>assistant\n"}


def test_props(model):
    with Server(model.parent, model, "-c", 512, "-np", 2, "--temp", 0.5, "-n", 9) as server:
        props = server.json("/props")
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["temperature"], defaults["params"]["n_predict"]) == (512, 0.5, 9)
    assert (props["total_slots"], props["model_alias"], props["model_path"]) == (2, "scripted", str(model))
    assert (props["chat_template"], props["eos_token"]) == (scripted_model.TEMPLATE, "<|im_end|>")


def test_these_routes_need_the_key(model):
    body = {"prompt": "a", "content": "a", "tokens": [1], "messages": [user("a")]}
    routes = {"/props": None} | dict.fromkeys(["/completion", "/tokenize", "/detokenize", "/apply-template"], body)
    with Server(model.parent, model, "-c", 512, "--api-key", "secret") as server:
        for path, sent in routes.items():
            assert server.request(path, sent).status == 401
            assert server.request(path, sent, {"Authorization": "Bearer secret"}).status == 200
