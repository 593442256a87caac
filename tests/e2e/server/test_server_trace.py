"""offload-serve --trace-out."""

import scripted_model
from server_support import Server
from support import execute, offload_run


def test_the_trace_is_that_of_offload_run_and_is_whole_after_each_request(tmp_path):
    model = scripted_model.write(tmp_path / "scripted.gguf")
    served, run = tmp_path / "served.trace", tmp_path / "run.trace"
    offload_run("-m", model, "--tokens", "72,105", "--temp", 0, "--draft", "off", "--trace-out", run)
    with Server(tmp_path, model, "-c", 512, "--draft", "off", "--trace-out", served) as server:
        server.json("/v1/completions", {"prompt": "Hi", "temperature": 0})
        assert served.read_text() == run.read_text()
    assert [line[0] for line in served.read_text().splitlines() if line[0] != "#"] == list("ppdddd")


def test_what_cannot_be_traced_is_refused(tmp_path):
    model = scripted_model.write(tmp_path / "scripted.gguf")
    size = model.stat().st_size
    serve = ["offload-serve", "-m", model, "--port", 0, "--trace-out"]
    assert "model file" in execute(*serve, model, expect=1).stderr and model.stat().st_size == size
    assert "one model" in execute(*serve, tmp_path / "trace", "--add-model", f"b={model}", expect=1).stderr
