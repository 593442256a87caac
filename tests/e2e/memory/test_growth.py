"""Ten times the input costs about ten times as much, and a long life costs no memory."""

import contextlib
import json
import os
import random
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from plain_model import WIDTH, PlainModel
from server_support import WEATHER, Server, memory, user
from support import BUILD, MIB, execute, id_list, unsanitized

pytestmark = unsanitized

# A child's peak starts from its parent's, so the kernel is asked through a parent that is small.
MEASURE = """import os, resource, subprocess, sys
status = subprocess.call(sys.argv[2:], env=os.environ | {"LD_PRELOAD": sys.argv[1]}, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(status)"""
KV_BYTES = 2 * WIDTH * 2  # of a token in one layer


@dataclass
class Cost:
    seconds: float  # of the processor
    peak: int
    allocations: int


def cost(program, *arguments, **options):
    under = [sys.executable, "-S", "-c", MEASURE, BUILD / "tests/drivers/libcount-allocations.so"]
    result = execute(program, *arguments, under=under, **options)
    seconds, peak = result.stdout.split()
    return Cost(float(seconds), int(peak) << 10, int(re.search(r"allocations: (\d+)", result.stderr)[1]))


def assert_about_linear(small, large):
    """A quadratic cost would be a hundred times as large."""
    assert large.seconds < 35 * small.seconds + 0.2
    assert large.peak < 11 * small.peak and large.allocations < 11 * small.allocations


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return PlainModel(layers=1).write_gguf(tmp_path_factory.mktemp("growth") / "model.gguf")


def run_cost(model, *flags):
    return cost("offload-run", "-m", model, "-t", 1, "--no-profile", "--seed", 1, *flags)


@pytest.mark.parametrize("unit", ["ab", " ", "\n ", "e\u0301", "\u0301\u0323", "7", "<|im_", "Hello, world! "])
def test_tokenizing_up_to_a_megabyte(tmp_path, model, unit):
    def tokenize(size):
        (tmp_path / "text").write_text(unit * (size // len(unit.encode())))
        return run_cost(model, "--tokenize", "-f", tmp_path / "text")

    assert_about_linear(tokenize(100_000), tokenize(1_000_000))


@pytest.mark.parametrize("encoding, flags", [("utf-8", []), ("utf-16", ["-c", 4096]), ("utf-8", ["-c", 10_000_000])])
def test_a_prompt_that_cannot_fit_is_refused_within_the_budget(tmp_path, model, encoding, flags):
    (tmp_path / "text").write_text("Hello, world! " * (MIB * 20 // 14), encoding)
    command = ("-m", model, "-f", tmp_path / "text", "--mem", "60M", *flags)
    assert cost("offload-run", *command, expect=1).peak < 30 * MIB
    cause = "a smaller -c" if 10_000_000 in flags else "the prompt does not fit in the context"
    assert cause in execute("offload-run", *command, expect=1).stderr


def test_a_long_text_in_utf_16_is_the_same_text(tmp_path, model):
    """Some of these characters have their two halves in different blocks of the file."""

    def tokenize(encoding):
        (tmp_path / "text").write_text("a\U0001f600" * 70_000, encoding)
        return execute("offload-run", "-m", model, "--tokenize", "-f", tmp_path / "text").stdout

    assert tokenize("utf-16") == tokenize("utf-8") == tokenize("utf-8-sig")


def test_a_long_conversation(model):
    def prompt(turns):
        call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        turn = [user("Rain?"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wet"}]
        request = {"messages": turn * turns, "tools": [{"type": "function", "function": WEATHER}]}
        return cost("tests/drivers/turn-driver", model, input=json.dumps({"request": request}))

    assert_about_linear(prompt(200), prompt(2000))


def test_a_long_prompt_takes_only_its_kv_cache(model):
    short, long = (run_cost(model, "--tokens", id_list([7] * n), "-n", 0, "-b", 256) for n in (1000, 10_000))
    assert long.peak - short.peak < 9000 * KV_BYTES + 3 * MIB and long.allocations < short.allocations + 10


def test_a_long_trace(tmp_path):
    def replay(tokens):
        rng = random.Random(0)
        rows = ("d" + "".join("\t" + id_list(rng.sample(range(32), 2)) for _ in range(4)) for _ in range(tokens))
        (tmp_path / "trace").write_text("# offload-trace 1 model=a layers=4 experts=32 top_k=2\n" + "\n".join(rows))
        return cost("offload-bench", "hits", tmp_path / "trace", "--slots", 40, "--policy", "lfu,lru,belady")

    assert_about_linear(replay(4000), replay(40_000))


def test_many_tensors(tmp_path):
    """The smaller has as many as Qwen3-30B-A3B."""

    def load(layers, experts):
        folder = PlainModel(layers, experts, seed=None).write_folder(tmp_path / str(layers))
        return run_cost(folder, "--tokens", 1, "-n", 1, "-c", 16, "--cache-slots", 8)

    assert_about_linear(load(48, 128), load(120, 512))


def test_20000_tokens_take_only_their_kv_cache(model):
    flags = ("-p", "a", "--ignore-eos", "--repeat-penalty", 1.1, "--trace-out", os.devnull)
    short, long = (run_cost(model, *flags, "-n", n) for n in (2000, 20_000))
    assert long.peak - short.peak < 18_000 * KV_BYTES + 3 * MIB and long.allocations == short.allocations


def count_descriptors(server):
    """Those of the store's unnamed files, which has limits of its own, come second."""
    unnamed = []
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            unnamed.append(os.readlink(link).endswith("(deleted)"))
    return unnamed.count(False), unnamed.count(True)


def test_1000_requests_take_no_more_than_200(tmp_path, model):
    tools = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}

    def ask(number):
        chat = {"messages": [user(f"{number} drops?")], "max_tokens": 4, "stream": number % 2 == 0}
        path, body, status = [
            ("/v1/chat/completions", chat | tools, 200),
            ("/v1/messages", chat, 200),
            ("/v1/responses", {"input": f"{number}?", "max_output_tokens": 4}, 200),
            ("/v1/completions", {"prompt": f"{number}", "max_tokens": 4, "logprobs": 2}, 200),
            ("/v1/chat/completions", {"messages": number, f"field{number}": 1}, 400),
        ][number % 5]
        assert server.request(path, body).status == status

    with Server(tmp_path, model, "-c", 2048) as server:
        held = []
        for numbers in (range(200), range(200, 1000)):
            for number in numbers:
                ask(number)
            held.append((memory(server, "RssAnon"), *count_descriptors(server)))
    assert held[1][0] - held[0][0] < MIB and held[1][1] <= held[0][1] + 2
    assert held[1][2] - held[0][2] <= 800 * 3 // 5, "only a reply to a conversation leaves a note"
