"""A second process takes half of a cgroup's memory, and the expert cache makes way for it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from plain_model import PlainModel
from server_support import PATIENCE, Server, wait_until
from support import BUILD, MIB, offload_run, unsanitized

# Making a cgroup takes privileges that a newcomer's shell may lack.
pytestmark = [unsanitized, pytest.mark.reference]

LIMIT = 1280 * MIB
# It takes a gigabyte a second, says so, and holds the memory until its input ends.
GREEDY = f"""import mmap, sys, time
held = []
while len(held) < {LIMIT // 2 // (10 * MIB)}:
    held.append(mmap.mmap(-1, {10 * MIB}, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    time.sleep(0.01)
print("taken", flush=True)
sys.stdin.read()"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts take 768 MiB, which is more than the default budget."""
    path = PlainModel(layers=8, experts=64, expert_width=4096).write_gguf(tmp_path_factory.mktemp("short") / "m.gguf")
    yield path
    path.unlink()


@pytest.fixture
def limited():
    """The start of a command that runs in a new cgroup below the test's own."""
    own = Path("/proc/self/cgroup").read_text()
    if v1 := re.search(r":memory:(.*)", own):
        parent, limit = "/sys/fs/cgroup/memory" + v1[1], "memory.limit_in_bytes"
    else:
        parent, limit = "/sys/fs/cgroup" + own.split("::")[-1].strip(), "memory.max"
    group = Path(parent) / f"offload-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / limit).write_text(str(LIMIT))
    except OSError as error:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip(f"no cgroup with a memory limit can be made here: {error}")
    yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
    group.rmdir()


@contextlib.contextmanager
def half_taken(limited):
    command = [*limited, sys.executable, "-S", "-c", GREEDY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as greedy:
        assert greedy.stdout.readline() == "taken\n"
        yield
    assert greedy.returncode == 0


def test_a_reply_goes_on_with_the_same_logits(tmp_path, model, limited):
    """The reply is stopped by the test, since one of a fixed length could end before the memory is taken."""
    flags = ["-m", model, "-p", "Hi", "--seed", 1, "--ignore-eos", "--no-profile", "--device", "cpu"]
    logits, stats, log = tmp_path / "logits", tmp_path / "stats", tmp_path / "log"

    command = [*limited, BUILD / "offload-run", *flags, "--logits-out", logits, "--stats-json", stats]
    with log.open("w") as errors, subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=errors) as run:
        try:
            wait_until(lambda: logits.exists() and logits.stat().st_size > 0)
            with half_taken(limited):
                wait_until(lambda: "memory has become short" in log.read_text())
                earlier = logits.stat().st_size
                wait_until(lambda: logits.stat().st_size > earlier + 200_000)
                run.send_signal(signal.SIGINT)
                run.wait(PATIENCE)
        finally:
            run.kill()
    assert run.returncode == -signal.SIGINT and log.read_text().count("memory has become short") == 1, log.read_text()
    figures = json.loads(stats.read_text())
    assert figures["returned_bytes"] > 100 * MIB
    offload_run(*flags, "-n", figures["generated_tokens"] + 2, "--logits-out", tmp_path / "expected")
    assert (tmp_path / "expected").read_bytes().startswith(logits.read_bytes())


@pytest.mark.parametrize(
    "program, flags",
    [
        ("offload-serve", ["--device", "cpu"]),
        ("tests/gpu/simulator/offload-serve-sim", ["--device", "cuda", "--vram", "48M"]),
    ],
)
def test_an_idle_server_makes_way_and_grows_again(tmp_path, model, limited, program, flags):
    if not (BUILD / program).exists():
        pytest.skip("this build has no CUDA simulator")

    def ask():
        server.json("/v1/completions", {"prompt": [1], "max_tokens": 1})
        reply = server.json("/v1/completions", {"prompt": [5, 6], "max_tokens": 2, "temperature": 0, "logprobs": 0})
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    with Server(tmp_path, model, *flags, "-c", 64, "--no-profile", program=program, under=limited) as server:
        expected = pytest.approx(ask(), abs=1e-3)
        with half_taken(limited):
            wait_until(lambda: server.figure("memory_returned_bytes") > 400 * MIB)
            assert ask() == expected
        wait_until(lambda: server.figure("memory_returned_bytes") == 0)
        assert ask() == expected and "memory is free again" in server.log
