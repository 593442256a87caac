"""No output replaces a file that the run reads, another output, or what an inherited stream already holds."""

import json
import os

import pytest
from fault_support import last_line
from plain_model import PlainModel
from support import execute, offload_run

OUTPUTS = ["--stats-json", "--trace-out", "--logits-out"]
SHORT = ("-n", 2, "--no-profile")


@pytest.fixture
def model(tmp_path):
    return PlainModel().write_folder(tmp_path / "model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(folder, *arguments, **options):
    before = contents(folder)
    assert "will not be overwritten" in last_line(offload_run(*arguments, *SHORT, expect=1, **options))
    assert contents(folder) == before


@pytest.mark.parametrize("flag, link", list(zip(OUTPUTS, [os.link, os.symlink, os.link], strict=True)))
def test_no_file_of_the_model_is_overwritten_under_any_name(tmp_path, model, flag, link):
    files = list(model.iterdir())
    assert model / "config.json" in files and model / "tokenizer.json" in files
    for path in files:
        link(path, tmp_path / path.name)
        assert_refused(tmp_path, "-m", model, "-p", "Hi", flag, tmp_path / path.name)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("flag", ["-f", "-jf", "--chat-template-file", "stdin"])
def test_no_input_is_overwritten(tmp_path, model, flag, output):
    path = tmp_path / "input"
    path.write_text("{}")
    inputs = {"-f": ["-f", path], "stdin": []}.get(flag, ["-p", "Hi", flag, path])
    with path.open() if flag == "stdin" else open(os.devnull) as stdin:
        assert_refused(tmp_path, "-m", model, *inputs, output, model / "../input", stdin=stdin)


@pytest.mark.parametrize("first", range(3))
def test_outputs_do_not_overwrite_each_other(tmp_path, model, first):
    flags = [OUTPUTS[first], tmp_path / "out", OUTPUTS[first - 1], model / "../out"]
    assert_refused(tmp_path, "-m", model, "-p", "Hi", *flags)
    offload_run("-m", model, "-p", "Hi", *SHORT, OUTPUTS[first], os.devnull, OUTPUTS[first - 1], os.devnull)


@pytest.mark.parametrize(
    "path, redirection",
    [("/dev/stdout", ">>log"), ("/dev/stderr", "2>>log"), ("/dev/fd/5", "5>>log"), ("log", ">>log")],
)
def test_an_inherited_stream_is_added_to(tmp_path, model, path, redirection):
    (tmp_path / "log").write_text("earlier\n")
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    offload_run("-m", model, "--tokens", "1,2,3", *SHORT, "--stats-json", path, under=shell, cwd=tmp_path)
    log = (tmp_path / "log").read_text(errors="replace")
    assert log.startswith("earlier\n")
    assert json.JSONDecoder().raw_decode(log[log.index("{\n") :])[0]["prompt_tokens"] == 3


def test_a_chart_does_not_overwrite_its_trace(tmp_path, model):
    trace = tmp_path / "trace"
    offload_run("-m", model, "-p", "Hi", "--ignore-eos", *SHORT, "--trace-out", trace)
    before = trace.read_bytes()
    assert "will not be overwritten" in execute("offload-bench", "hits", trace, "--svg", trace, expect=1).stderr
    assert trace.read_bytes() == before
