"""Each request for memory fails in turn: the job says so or gets by, and nothing leaks."""

import json
import os
import re
import subprocess

import pytest
from pack_support import make_pack
from plain_model import PlainModel
from server_support import WEATHER, user
from support import BUILD, execute, unsanitized

pytestmark = unsanitized

MODEL = PlainModel(layers=1, experts=3)
CHAT = {"messages": [user("Rain?")]}
# The suite takes every seventh request of the longest jobs.
STEP = 1 if os.environ.get("OFFLOAD_THOROUGH") else 7
NO_STACK_CACHE = {"GLIBC_TUNABLES": "glibc.pthread.stack_cache_size=0"}


def refuse_in_turn(model, job, argument, step=1):
    environment = os.environ | NO_STACK_CACHE
    result = execute("tests/faults/allocation-driver", model, job, argument, 1, step, env=environment)
    *faults, count = result.stdout.splitlines()
    assert faults == [] and int(count.split()[0]) > 100


@pytest.fixture
def model(tmp_path):
    return MODEL.write_gguf(tmp_path / "model.gguf")


def test_gguf(model):
    refuse_in_turn(model, "open", json.dumps(CHAT))


def test_folder(tmp_path):
    refuse_in_turn(MODEL.write_folder(tmp_path / "model"), "open", json.dumps(CHAT), STEP)


def test_pack(tmp_path, model):
    refuse_in_turn(make_pack(model, tmp_path / "model.pack", "--zstd"), "open", "", STEP)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4", "gemma4", "gpt_oss", "qwen3_next"])
def test_other_kinds_of_layer(gguf_fixture, name):
    refuse_in_turn(gguf_fixture(name).model, "open", "", STEP)


def test_turn(model):
    tools = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required", "stop": ["END"]}
    refuse_in_turn(model, "turn", json.dumps(CHAT | tools))


def test_packing(tmp_path, model):
    refuse_in_turn(model, "pack", tmp_path / "model.pack", STEP)


def test_strings_whose_closing_quote_outgrows_the_json_lexers_buffer(model):
    call = {"name": "f", "arguments": json.dumps({"a": "x" * (2**4 - 2)})}
    messages = [user("Rain?"), {"role": "assistant", "tool_calls": [call]}]
    refuse_in_turn(model, "turn", json.dumps({"messages": messages, "unused": "x" * (2**16 - 2)}))


def start_and_stop_server(flags, refusal):
    """Its exit status, what it said, how many requests for memory it made, and how much it held at its end."""
    preload = {"LD_PRELOAD": str(BUILD / "tests/faults/librefusal.so"), "REFUSAL": str(refusal)}
    command, said = [BUILD / "offload-serve", "--port", "0", *map(str, flags)], ""
    environment = os.environ | NO_STACK_CACHE | preload
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        for line in server.stderr:
            said += line
            if "listening on" in line:
                server.terminate()
    counts = re.search(r"(\d+) requests, (-?\d+) held\n$", said)
    assert counts, (refusal, server.returncode, said)
    return server.returncode, said[: counts.start()], int(counts[1]), int(counts[2])


def test_starting_the_server(tmp_path, model):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    flags = ["-m", model, "-c", 128, "-t", 1, "--no-profile", "--parallel", 2, "--sleep-idle-seconds", 60]
    flags += ["--chat-template-file", tmp_path / "chat.jinja", "--reasoning-budget", 5, "--chat-template-kwargs", "{}"]
    status, _, requests, usually_held = start_and_stop_server(flags, 0)
    assert status == 0 and requests > 20
    faults = []
    for refusal in range(1, requests + 1):
        status, said, _, held = start_and_stop_server(flags, refusal)
        explained = status == 1 and re.search("memory|cannot start", said.lower().splitlines()[-1])
        leaks = held > usually_held and "libmicrohttpd cannot start" not in said  # it keeps the socket then
        if leaks or not (status == 0 or explained):
            faults.append((refusal, status, said, held - usually_held))
    assert faults == []
