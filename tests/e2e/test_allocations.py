"""Each request for memory fails in turn: the job says so or gets by, and nothing leaks."""

import json
import os

import pytest
from pack_support import make_pack
from plain_model import PlainModel
from server_support import WEATHER, user
from support import execute, unsanitized

pytestmark = unsanitized

MODEL = PlainModel(layers=1, experts=3)
CHAT = {"messages": [user("Rain?")]}
# The suite takes every seventh request of the longest jobs.
STEP = 1 if os.environ.get("OFFLOAD_THOROUGH") else 7


def refuse_in_turn(model, job, argument, step=1):
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.pthread.stack_cache_size=0"}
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
