"""On a restricted or failing machine a run gives the usual answer or a clear error."""

import ctypes
import json
import mmap
import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from fault_support import PAGED, QUESTION, answer, bad_disk, last_line, limit_files, need_direct_reads, restricted
from pack_support import make_pack, offload_pack
from plain_model import PlainModel
from server_support import Server, user
from suites import skip_on_this_machine
from support import BUILD, MIB, execute, offload_run, unsanitized

MODEL = PlainModel(layers=3, experts=8, expert_width=96)
THREADS = ("--io", "threads", "--prefetch", "on")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    gguf = MODEL.write_gguf(folder / "model.gguf")
    assert gguf.stat().st_size % 512 != 0
    return {
        "gguf": gguf,
        "folder": MODEL.write_folder(folder / "model"),
        "pack": make_pack(gguf, folder / "model.pack"),
    }


@pytest.fixture(scope="module")
def model(models):
    return models["gguf"]


@pytest.fixture(scope="module")
def usual(model):
    return answer(model.parent, model)[0]


@pytest.fixture(scope="module")
def usual_text(model):
    return offload_run("-m", model, *PAGED).stdout


@pytest.mark.parametrize("what", ["uring-enter", "uring-probe"])
def test_half_of_io_uring_is_no_use(tmp_path, model, usual, what):
    logits, said = answer(tmp_path, model, under=restricted(what))
    assert logits == usual and said.count("reading with threads") == 1


def test_one_core(tmp_path, model, usual):
    def confine():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    assert answer(tmp_path, model, "-t", 6, *THREADS, preexec_fn=confine)[0] == usual
    offload_run("-m", model, "-p", "a", "-n", 1, "--stats-json", tmp_path / "stats", preexec_fn=confine)
    assert json.loads((tmp_path / "stats").read_text())["threads"] == 1


@unsanitized
def test_no_thread_can_be_started(model):
    assert "thread" in last_line(offload_run("-m", model, *PAGED, *THREADS, under=restricted("threads"), expect=1))


@pytest.mark.parametrize("home", ["read-only", "missing", "a file", "unset"])
def test_an_ordinary_user_with_no_locked_memory_and_no_home(tmp_path, model, usual_text, home):
    (tmp_path / "a file").touch()
    (tmp_path / "read-only").mkdir(0o500)
    environment = {key: value for key, value in os.environ.items() if key not in ("HOME", "XDG_CACHE_HOME")}
    if home != "unset":
        environment["HOME"] = str(tmp_path / ("read-only/missing" if home == "missing" else home))
    result = offload_run("-m", model, *QUESTION, "--cache-slots", 3, under=restricted("ordinary"), env=environment)
    assert result.stdout == usual_text and not any((tmp_path / "read-only").iterdir())


def test_a_model_that_may_not_be_read(tmp_path, model):
    shutil.copy(model, tmp_path / "secret.gguf").chmod(0)
    result = offload_run("-m", tmp_path / "secret.gguf", *PAGED, under=restricted("ordinary"), expect=1)
    assert "secret.gguf: cannot open: Permission denied" in last_line(result)


@pytest.mark.parametrize("kind", ["gguf", "folder", "pack"])
@pytest.mark.parametrize(
    "fault, direct",
    [("flaky", None), ("sector 512", True), ("sector 4096", True), ("refuse-direct 0", False)]
    + [("refuse-direct 60", False), ("wrong-direct", False)],
)
def test_odd_reads_change_nothing(tmp_path, models, kind, fault, direct):
    need_direct_reads(models[kind])
    logits, said = answer(tmp_path, models[kind], *THREADS, "--stats-json", tmp_path / "stats", env=bad_disk(fault))
    assert logits == answer(tmp_path, models[kind])[0]
    if direct is not None:
        assert json.loads((tmp_path / "stats").read_text())["direct_io"] == direct
        assert said.count("through the page cache") == (not direct)


@pytest.mark.parametrize("kind", ["gguf", "pack"])
def test_a_failed_read_ends_the_text_and_never_changes_it(models, usual_text, kind):
    need_direct_reads(models[kind])
    failures = 0
    for period in range(7, 400, 53):
        result = offload_run("-m", models[kind], *PAGED, *THREADS, env=bad_disk(f"eio-every {period}"), expect=None)
        if result.returncode == 0:
            assert result.stdout == usual_text
        else:
            failures += 1
            assert result.returncode == 1 and usual_text.startswith(result.stdout.rstrip("\n\ufffd"))
            assert str(models[kind]) in last_line(result) and "Input/output error" in last_line(result)
    assert failures > 3 if kind == "gguf" else failures <= 1, "a pack's reads are tried twice"


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        start = np.frombuffer(mapped, np.uint8).ctypes.data
        assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (start, len(mapped), pages.ctypes.data))) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def test_buffered_reads_do_not_stay_in_the_page_cache(tmp_path):
    path = PlainModel(layers=4, experts=32, expert_width=2048, seed=None).write_gguf(tmp_path / "large.gguf")
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path) > MIB:
        skip_on_this_machine("this file system keeps its files in memory")
    offload_run("-m", path, *QUESTION, "--preload", "--no-profile", under=restricted("direct"))
    assert cached_bytes(path) < path.stat().st_size / 4
    path.unlink()


def completion(server, prompt, expect=200):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0}
    reply = server.json("/v1/completions", body, expect=expect)
    return reply["choices"][0]["text"] if expect == 200 else reply["error"]["message"]


@pytest.mark.parametrize("kind", ["gguf", "pack"])
def test_the_server_fails_one_request_and_serves_the_next(tmp_path, monkeypatch, models, kind):
    need_direct_reads(models[kind])
    broken = tmp_path / "broken"
    for key, value in bad_disk(f"eio {broken}").items():
        monkeypatch.setenv(key, value)
    with Server(tmp_path, models[kind], "--cache-slots", 3, "-b", 1, *THREADS) as server:
        expected = completion(server, "Rain?")
        for prompt in ("Rain?", "Snow?"):
            broken.touch()
            assert "Input/output error" in completion(server, prompt, expect=500)
            broken.unlink()
            assert completion(server, "Rain?") == expected


def test_the_server_carries_on_from_a_mirror(tmp_path, models):
    path = shutil.copy2(models["pack"], tmp_path / "model.pack")
    with Server(tmp_path, path, "--mirror", models["pack"], "--cache-slots", 3, "-b", 1) as server:
        expected = completion(server, "Rain?")
        os.truncate(path, 100_000)
        assert completion(server, "Rain?") == expected


def test_the_server_needs_no_cache_folder(tmp_path, model):
    (tmp_path / "cache").touch()
    prompts = [f"{number} drops of rain. " * 3 for number in range(2)]
    with Server(tmp_path, model) as server:
        first = [completion(server, prompt) for prompt in prompts]
        assert [completion(server, prompt) for prompt in prompts] == first
        assert server.json("/v1/chat/completions", {"messages": [user("Rain?")], "max_tokens": 2})["choices"]
    assert server.log.count("cannot keep conversations") == 1


@pytest.mark.parametrize("kind", ["gguf", "pack"])
@pytest.mark.parametrize("harm", ["deleted", "renamed over", "copied over", "truncated"])
def test_a_model_that_changes_while_in_use(tmp_path, models, kind, harm):
    path = shutil.copy2(models[kind], tmp_path / "model")
    other = PlainModel(**vars(MODEL) | {"seed": 1}).write_gguf(tmp_path / "other.gguf")
    other = make_pack(other, tmp_path / "other.pack") if kind == "pack" else other
    with Server(tmp_path, path, "--cache-slots", 3, "-b", 1) as server:
        expected = completion(server, "Rain?")
        {
            "deleted": path.unlink,
            "renamed over": lambda: other.replace(path),
            "copied over": lambda: shutil.copyfile(other, path),
            "truncated": lambda: os.truncate(path, 100_000),
        }[harm]()
        if harm in ("deleted", "renamed over"):
            assert completion(server, "Rain?") == expected
        else:
            assert str(path) in completion(server, "Rain?", expect=500)
            assert server.request("/v1/models").status == 200


@pytest.mark.parametrize("flag", ["--logits-out", "--trace-out", "--stats-json"])
def test_a_full_disk_under_an_output_file(tmp_path, model, flag):
    assert "/dev/full: cannot write" in offload_run("-m", model, *PAGED, flag, "/dev/full", expect=1).stderr
    result = offload_run("-m", model, *PAGED, flag, tmp_path / "out", preexec_fn=limit_files(100), expect=1)
    assert f"{tmp_path / 'out'}: cannot write" in result.stderr


def test_a_full_disk_under_the_profile_leaves_the_old_one(tmp_path, model, usual_text):
    offload_run("-m", model, *QUESTION)
    (profile,) = (tmp_path / "xdg/offload").iterdir()
    old = profile.read_bytes()
    assert offload_run("-m", model, *QUESTION, preexec_fn=limit_files(60)).stdout == usual_text
    assert list(profile.parent.iterdir()) == [profile] and profile.read_bytes() == old


def test_a_full_disk_under_the_servers_states(tmp_path, model):
    prompts = [f"{number} drops of rain. " * 30 for number in range(3)]
    with Server(tmp_path, model, "--state-dir", tmp_path / "states", "-c", 1024, "-b", 1) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        first = [completion(server, prompt) for prompt in prompts]
        assert [completion(server, prompt) for prompt in prompts] == first
    assert all(path.stat().st_size < 20_000 for path in (tmp_path / "states").rglob("*"))


def with_stdout(redirection):
    return ["sh", "-c", f'exec "$@" {redirection}', "sh"]


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_every_program_notices_a_stdout_that_takes_nothing(tmp_path, model, redirection):
    trace = tmp_path / "run.trace"
    offload_run("-m", model, *PAGED, "--trace-out", trace)
    commands = [(f"offload-{name}", "--help") for name in ("run", "pack", "serve", "bench")]
    commands += [("offload-run", "-m", model, *PAGED, *flags) for flags in ([], ["--tokenize"])]
    for command in [*commands, ("offload-bench", "hits", trace)]:
        assert "cannot write" in execute(*command, under=with_stdout(redirection), expect=1).stderr, command
    assert "/dev/full" in execute("offload-bench", "hits", trace, "--svg", "/dev/full", expect=1).stderr


def test_what_is_meant_for_a_closed_stream_lands_in_no_file(tmp_path, model, usual):
    assert answer(tmp_path, model, under=with_stdout("<&- 2>&-"))[0] == usual
    assert usual.startswith(answer(tmp_path, model, under=with_stdout(">&-"), expect=1)[0])


def interruptions(program, *arguments):
    """Runs the program again and again, with Ctrl-C at later and later reads, until it gets to its end."""
    read = 1
    while True:
        result = execute(program, *arguments, env=bad_disk(f"interrupt {read}"), expect=None, timeout=60)
        if "not interrupted" in result.stderr:
            assert result.returncode == 0 and read > 8, result.stderr
            return
        assert result.returncode == -signal.SIGINT, (read, result.stderr)
        yield result
        read += 1 + read // 3


@pytest.mark.parametrize("flags", [("--cache-slots", 3), ("--preload",)])
def test_ctrl_c_at_any_stage_of_a_run(tmp_path, model, usual_text, flags):
    stats = tmp_path / "stats.json"
    for result in interruptions("offload-run", "-m", model, *QUESTION, *THREADS, *flags, "--stats-json", stats):
        assert usual_text.startswith(result.stdout.rstrip("\n\ufffd"))
        assert not stats.exists() or json.loads(stats.read_text())["generated_tokens"] <= 12
        assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.slow
def test_ctrl_c_at_any_stage_of_packing(tmp_path, models):
    out = tmp_path / "out.pack"
    for _ in interruptions("offload-pack", models["gguf"], "-o", out):
        assert not out.exists() or out.read_bytes() == models["pack"].read_bytes()
        offload_pack(models["gguf"], "-o", out)
        assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == models["pack"].read_bytes()
        out.unlink()
    assert list(interruptions("offload-pack", "--verify", out))


@pytest.mark.parametrize("read", [1, 20, 50])
def test_ctrl_c_while_the_server_starts(tmp_path, model, read):
    command = [BUILD / "offload-serve", "-m", model, "--port", "0", "--preload", *THREADS]
    result = subprocess.run(command, env=bad_disk(f"interrupt {read}"), capture_output=True, timeout=60)
    assert result.returncode == 0 and result.stderr.endswith(b"cancelled\n"), result.stderr
    assert not list((tmp_path / "xdg/offload").glob("serve-*"))
