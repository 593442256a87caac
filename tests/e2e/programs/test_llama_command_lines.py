"""Command lines and variables written for llama.cpp, given to offload-run and offload-serve."""

import json
import os
import shlex
import shutil
import socket

import numpy as np
import pytest
from server_support import Server
from support import evaluate, execute, offload_run

SHARED_LINES = [
    '--threads -1 --ctx-size 16384 -ngl 99 -ot ".ffn_.*_exps.=CPU" --jinja --top_p 0.95 --prio 3',
    "-fa on -ctk q8_0 -ctv q8_0 -ub 2048 --n-cpu-moe 16 --no-mmap --fit on --reasoning-format deepseek",
    "-np 1 --spec-type draft-mtp --spec-draft-n-max 2 --rope-scaling yarn --rope-scale 4 --no-context-shift",
    "-fa --mlock -dev none -ngl 99 --top-k -1 --mirostat 0 --typical 1.0 --dry-multiplier 0.0 --color",
]
YARN = ("--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 64)


def run(model, *flags, expect=0, **variables):
    fixed = ("-m", model, "--raw", "-p", "a", "--temp", 0, "--no-profile")
    return offload_run(*fixed, *flags, env=os.environ | variables, expect=expect)


@pytest.mark.parametrize("line", SHARED_LINES)
def test_ordinary_lines_start(demo_model, tmp_path, line):
    result = run(demo_model, "-n", 3, *shlex.split(line))
    assert result.stdout == "bcd\n" and result.stderr.count("ignoring") == 1
    with Server(tmp_path, demo_model, *shlex.split(line)) as server:
        assert server.log.count("ignoring") == 1


def test_one_note_names_what_is_ignored(demo_model):
    notes = run(demo_model, "-n", 1, "-ub", 8, "--jinja", "--no-mmap", "-ub", 9, "-fa=on").stderr.splitlines()
    assert notes[0].endswith("do not change the answer: -ub, --no-mmap, -fa")


@pytest.mark.parametrize("program", ["offload-run", "offload-serve"])
def test_all_refusals_come_at_once(demo_model, program):
    line = "--mirostat 2 --lora a.gguf --frobnicate 3 -ub 8 --context-shift --reasoning-format none"
    said = execute(program, "-m", demo_model, *line.split(), expect=2).stderr.splitlines()
    names = ["--mirostat", "--lora", "--frobnicate", "--context-shift", "--reasoning-format"]
    assert len(said) == len(names) and all(name in line for name, line in zip(names, said, strict=True))


@pytest.mark.parametrize(
    ("theirs", "ours", "is_noted"),
    [
        ("-ctk q8_0 -ctv q8_0", "--kv-type q8_0", False),
        ("-ctk q8_0 -ctv q4_0", "--kv-type q8_0", True),
        ("-ctk q8_0", "--kv-type f16", True),
        ("-ctk q4_0 -ctv q4_0", "--kv-bits 4", True),
        ("-ctk q4_0 -ctv q4_0 --kv-type f32", "--kv-type f32", False),
    ],
)
def test_cache_types(demo_model, tmp_path, theirs, ours, is_noted):
    given, expected = (evaluate(tmp_path, demo_model, [1, 2, 3], *flags.split()) for flags in (theirs, ours))
    assert np.array_equal(given.logits, expected.logits) and ("the nearest" in given.stderr) == is_noted


def test_the_command_line_wins_over_variables(demo_model):
    result = run(demo_model, LLAMA_ARG_N_PREDICT="2", LLAMA_ARG_HOST="ignored", LLAMA_ARG_CTX_SIZE="")
    assert result.stdout == "bc\n" and "environment: LLAMA_ARG_N_PREDICT\n" in result.stderr
    assert run(demo_model, "--predict", 1, LLAMA_ARG_N_PREDICT="wrong").stdout == "b\n"
    assert "LLAMA_ARG_N_PREDICT takes" in run(demo_model, LLAMA_ARG_N_PREDICT="wrong", expect=2).stderr
    assert "LLAMA_ARG_CONTEXT_SHIFT is not" in run(demo_model, LLAMA_ARG_CONTEXT_SHIFT="1", expect=2).stderr
    run(demo_model, "-n", 1, "--no-context-shift", LLAMA_ARG_CONTEXT_SHIFT="1")
    run(demo_model, "-n", 1, LLAMA_ARG_CONTEXT_SHIFT="false")
    run(demo_model, "-n", 1, LLAMA_ARG_REASONING="off")
    offload_run("--help", env=os.environ | {"LLAMA_ARG_THREADS": "wrong"})


def test_variables_never_leave_a_server_more_open(demo_model, tmp_path):
    (tmp_path / "keys").write_text("# the only one\r\nsecret\r\n")
    variables = {"LLAMA_ARG_API_KEY_FILE": str(tmp_path / "keys"), "LLAMA_ARG_HOST": "", "LLAMA_ARG_CORS_ORIGINS": "*"}
    origins = ("--cors-origins", "http://a.test,http://b.test")
    with Server(tmp_path, demo_model, *origins, variables=variables) as server:

        def status(**headers):
            connection = server.send("/v1/completions", {"prompt": "a", "max_tokens": 1}, headers)
            code = connection.getresponse().status
            connection.close()
            return code

        assert status() == 401
        assert status(Authorization="Bearer secret", Origin="http://b.test") == 200
        assert status(Authorization="Bearer secret", Origin="http://c.test") == 403
    with Server(tmp_path, demo_model, "--host", "127.0.0.1", variables={"LLAMA_ARG_HOST": "not an address"}):
        pass
    (tmp_path / "empty").write_text("# no key\n")
    for name, value in ("API_KEY_FILE", tmp_path / "empty"), ("API_KEY_FILE", ""), ("SSL_KEY_FILE", tmp_path / "keys"):
        environment = os.environ | {f"LLAMA_ARG_{name}": str(value)}
        assert name in execute("offload-serve", "-m", demo_model, env=environment, expect=2, timeout=60).stderr


def test_a_file_of_a_repository_without_asking_the_hub(demo_model, tmp_path):
    repository, commit = tmp_path / "hub/models--a--b", "c" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    shutil.copy(demo_model, repository / "snapshots" / commit / "wanted.gguf")
    (repository / "snapshots" / commit / "other-Q8_0.gguf").write_text("no model")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        environment = os.environ | {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_ENDPOINT": endpoint,
        }
        flags = ("-hff", "wanted.gguf", "-hf", "a/b:Q8_0", "--offline", "--raw", "-p", "a", "-n", 2, "--temp", 0)
        assert offload_run(*flags, env=environment, timeout=60).stdout == "bc\n"
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert "name it with -hf" in offload_run("-hff", "m.gguf", "-m", "x", "-p", "a", expect=2).stderr


def test_stop_strings_and_biases(demo_model):
    assert run(demo_model, "-n", 9, "-r", "zz", "--reverse-prompt", "ef").stdout == "bcd\n"
    assert run(demo_model, "-n", 2, "-l", f"{ord('x')}+1000").stdout == "xx\n"
    assert "b" not in run(demo_model, "-n", 1, "-l", f"{ord('b')}-inf", "-l", f"{ord('k')}+1").stdout
    assert "15043+1.5" in run(demo_model, "-l", "98", expect=2).stderr
    assert "99999" in run(demo_model, "-n", 1, "-l", "99999+1", expect=1).stderr


def test_a_system_message_from_a_file(demo_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    system = tmp_path / "system.txt"
    system.write_text("be")
    chat = ("-m", demo_model, "-p", "hi", "-sysf", system, "--chat-template-file", tmp_path / "chat.jinja")
    assert bytes(map(int, offload_run(*chat, "--tokenize").stdout.split())) == b"be;hi;"
    offload_run(*chat, "-n", 1, "--stats-json", system, expect=1)
    assert system.read_text() == "be"


def test_rope_flags_equal_the_same_settings_in_the_config(recorded_model, recorded_gguf, tmp_path):
    plain = recorded_model("qwen3_moe")
    edited = shutil.copytree(plain.model, tmp_path / "edited")
    config = json.loads((edited / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    (edited / "config.json").write_text(json.dumps(config))

    def outcome(model, *flags):
        return evaluate(tmp_path, model, plain.tokens, "--kv-type", "f32", *flags)

    expected, unscaled = outcome(edited).logits, outcome(plain.model).logits
    assert np.abs(expected - unscaled).max() > 0.01
    scaled = outcome(plain.model, *YARN)
    assert np.array_equal(scaled.logits, expected) and scaled.stats["context"] == 4 * 64
    assert np.abs(outcome(recorded_gguf("qwen3_moe").model, *YARN).logits - expected).max() < 1e-4
    assert np.array_equal(outcome(edited, "--rope-scaling", "none").logits, unscaled)


def test_states_saved_under_other_rope_flags_are_not_reused(demo_model, tmp_path):
    def cached_tokens(*flags):
        with Server(tmp_path, demo_model, "--state-dir", tmp_path / "states", *flags) as server:
            connection = server.send("/v1/completions", {"prompt": "abc" * 70, "max_tokens": 1})
            usage = json.load(connection.getresponse())["usage"]
            connection.close()
            return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens() == 0
    assert cached_tokens(*YARN) == 0
    assert cached_tokens(*YARN) > 0
