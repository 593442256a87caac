"""What the server has in llama.cpp's shapes: timings, prompt progress and its own routes."""

import json

import pytest
import scripted_model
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


@pytest.mark.parametrize("path", ["/v1/completions"])
def test_prompt_progress_runs_from_the_cache_to_the_total(server, path):
    known = path[::-1] * 4
    server.json(path, {"prompt": known + "."})
    sent = chunks(server, path, {"prompt": known + "x" * 300, "return_progress": True})
    reports = [chunk["prompt_progress"] for chunk in sent if "prompt_progress" in chunk]
    assert all(set(report) == {"total", "cache", "processed", "time_ms"} for report in reports)
    assert {(report["cache"], report["total"]) for report in reports} == {(len(known), len(known) + 300)}
    processed = [report["processed"] for report in reports]
    assert processed == sorted(set(processed))
    assert (processed[0], processed[-1]) == (len(known), len(known) + 300)
