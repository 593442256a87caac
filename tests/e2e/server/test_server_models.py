"""Several models behind one server, of which one is loaded at a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import scripted_model
from server_support import Server, memory, user, wait_until, with_tokenizer
from support import MIB, execute, unsanitized

SAYS = {"alpha": "I am alpha.", "beta": "Beta here."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "models"
    (folder / "beta").mkdir(parents=True)
    scripted_model.write(folder / "alpha.gguf", scripted_model.SCRIPTS | {"text": ["I a", "m al", "pha", "."]})
    scripted_model.write(folder / "beta/beta-F32.gguf", {"text": ["Beta", " here."]})
    scripted_model.write(folder.parent / "outside.gguf")
    for other in ("broken.gguf", "notes.txt", "mmproj-F16.gguf", "beta/mmproj.gguf", "split-00002-of-00002.gguf"):
        (folder / other).write_text("not a model")
    return folder


@pytest.fixture
def server(folder, tmp_path):
    with Server(tmp_path, None, "--models-dir", folder, "-c", 100_000) as running:
        yield running


def ask(server, name, text="Hi"):
    return server.json("/v1/chat/completions", {"model": name, "messages": [user(text)]})


def said(reply):
    return reply["choices"][0]["message"]["content"]


def statuses(server):
    return {model["id"]: model["status"]["value"] for model in server.json("/v1/models")["data"]}


def test_a_request_chooses_its_model(server):
    assert statuses(server) == dict.fromkeys(["alpha", "beta", "broken"], "unloaded")
    assert server.figure("model") is None
    for name in ("beta", "alpha", "beta"):
        reply = ask(server, name)
        assert (reply["model"], said(reply)) == (name, SAYS[name])
        assert [model for model, status in statuses(server).items() if status == "loaded"] == [name]
        assert server.figure("model") == server.json("/props")["model_alias"] == name
    assert server.json("/v1/models/alpha")["context_length"] == 100_000
    assert server.json("/detokenize", {"model": "beta", "tokens": [258]}) == {"content": "Beta"}
    assert said(ask(server, None)) == SAYS["alpha"], "the default must not depend on what others have asked"
    assert server.json("/props?model=beta")["model_alias"] == "beta"


def test_an_unknown_name_is_refused_and_is_never_a_path(server, folder):
    for name in ("gamma", "../outside", "../outside.gguf", str(folder.parent / "outside.gguf"), "alpha\0"):
        error = server.json("/v1/chat/completions", {"model": name, "messages": [user("Hi")]}, expect=404)["error"]
        assert error["code"] == "model_not_found" and error["message"].endswith("alpha, beta, broken")
    assert server.request("/v1/models/gamma").status == server.request("/props?model=gamma").status == 404
    assert server.figure("model") is None


def test_a_model_that_cannot_load_fails_only_its_requests(server):
    ask(server, "alpha")
    error = server.json("/v1/completions", {"model": "broken", "prompt": "a"}, expect=503)["error"]
    assert "'broken' cannot be loaded" in error["message"] and "broken.gguf" in error["message"]
    assert said(ask(server, "alpha")) == SAYS["alpha"]


def test_a_switch_waits_for_running_replies(server):
    running = server.occupy()
    leaves = server.send("/v1/completions", {"model": "broken", "prompt": "a"})
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, server, "beta")
        leaves.close()
        generated = server.figure("generated_tokens_total")
        wait_until(lambda: server.figure("generated_tokens_total") > generated)
        assert not waiting.done() and server.figure("model") == "alpha"
        running.close()
        assert said(waiting.result()) == SAYS["beta"]


def test_a_signal_fails_those_who_wait_for_a_switch(server):
    running = server.occupy()
    waiting = server.send("/v1/completions", {"model": "beta", "prompt": "a"})
    generated = server.figure("generated_tokens_total")
    wait_until(lambda: server.figure("generated_tokens_total") > generated)
    server.stop()
    assert waiting.getresponse().status == running.getresponse().status == 503


@unsanitized
def test_switching_under_load_stays_in_the_budget(folder, tmp_path):
    flags = [
        "--models-dir",
        folder,
        "-c",
        512,
        "-np",
        2,
        "--mem",
        "96M",
        "--max-body",
        "256K",
        "--sleep-idle-seconds",
        60,
    ]
    names = ["alpha", "beta"] * 15
    with Server(tmp_path, folder / "alpha.gguf", *flags) as server, ThreadPoolExecutor(4) as pool:
        assert [said(reply) for reply in pool.map(lambda name: ask(server, name), names)] == [SAYS[n] for n in names]
        settled = memory(server, "VmRSS")
        for name in names:
            ask(server, name)
        assert memory(server, "VmRSS") < settled + 4 * MIB
        assert memory(server, "VmHWM") < 96 * MIB


def test_conversations_survive_a_switch_and_stay_with_their_model(tmp_path):
    """The two models have the same weights and vocabulary, and differ only in their RoPE."""
    paths = {
        name: scripted_model.write_attentive(tmp_path / f"{name}.gguf", name == "yarn") for name in ("plain", "yarn")
    }
    body = {
        "prompt": "A prompt that is long enough to be saved. " * 2,
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": 0,
    }

    def complete(server, name):
        reply = server.json("/v1/completions", body | {"model": name})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]

    with Server(tmp_path, paths["yarn"], "-c", 512) as alone:
        _, expected = complete(alone, "yarn")
    with Server(tmp_path, paths["plain"], "--add-model", f"other={paths['yarn']}", "-c", 512) as server:
        _, plain = complete(server, "plain")
        assert plain != expected
        assert complete(server, "other") == (0, expected)
        assert complete(server, "plain") == (len(body["prompt"]) - 1, plain)
        assert complete(server, "other") == (len(body["prompt"]) - 1, expected)


def test_packs_and_hugging_face_folders_are_found(folder, tmp_path, recorded_model):
    models = tmp_path / "models"
    models.mkdir()
    with_tokenizer(recorded_model("olmoe").model, models / "olmoe")
    execute("offload-pack", folder / "alpha.gguf", "-o", models / "alpha.pack")
    with Server(tmp_path, None, "--models-dir", models) as server:
        assert list(statuses(server)) == ["alpha.pack", "olmoe"]
        for name, family in (("olmoe", "olmoe"), ("alpha.pack", "qwen3_moe")):
            server.json("/v1/completions", {"model": name, "prompt": "a", "max_tokens": 2})
            status = server.json("/status")
            assert status["family"] == family and len(status["tiers"]) == status["moe_layers"] * status["experts"]


def test_mistakes_in_the_flags(tmp_path):
    serve = ["offload-serve", "--port", 0]
    assert "NAME=MODEL" in execute(*serve, "--add-model", "a.gguf", expect=2).stderr
    assert "both be called 'a'" in execute(*serve, "-m", "a.gguf", "--add-model", "a=b.gguf", expect=1).stderr
    assert "holds no GGUF" in execute(*serve, "--models-dir", tmp_path, expect=1).stderr
    assert "No such file" in execute(*serve, "--models-dir", tmp_path / "none", expect=1).stderr
