"""Packing that is stopped, that is aimed at the wrong place, or whose source is being downloaded."""

import fcntl
import json
import os
import pty
import re
import resource
import shutil
import signal
import struct
import subprocess
import threading

import pytest
from fault_support import bad_disk
from mock_hub import REPOSITORY, MockHub
from pack_reader import Pack
from pack_support import flip, make_pack, offload_pack
from plain_model import PlainModel
from support import BUILD, MIB, QUANTISED, offload_run, unsanitized

SPEC = f"hf:{REPOSITORY}"
FLAGS = [[], ["--zstd"], ["--type", "Q8_0"]]
BAD_DISK_KEYS = ("LD_PRELOAD", "BAD_DISK", "ASAN_OPTIONS")


@pytest.fixture
def source(tmp_path, recorded_gguf):
    return shutil.copy(recorded_gguf("qwen3_moe").model, tmp_path / "model.gguf")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.pack"


@pytest.fixture
def hub():
    mock = MockHub()
    yield mock
    mock.close()


def names_beside(path):
    return sorted(file.name for file in path.parent.iterdir())


def fill_the_disk(source, out, size, *flags):
    """Packs with room for only `size` bytes in a file."""
    result = offload_pack(
        source, "-o", out, *flags, expect=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    )
    assert "cannot write" in result.stderr and "resumes" in result.stderr and not out.exists()
    return out.with_suffix(".pack.partial")


def publish(hub, folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith("reference")}
    hub.publish(files)
    return files


@pytest.mark.parametrize("flags", FLAGS)
def test_a_full_disk_is_resumed_to_the_same_bytes(tmp_path, source, out, flags):
    original, whole = source.read_bytes(), make_pack(source, tmp_path / "whole.pack", *flags).read_bytes()
    flags = [*flags, "--mirror", out.with_name("mirror")]
    partial = fill_the_disk(source, out, len(whole) // 2, *flags)
    assert "unfinished" in offload_run("-m", partial, "--tokens", 1, expect=1).stderr
    assert "unfinished" in offload_pack("--verify", partial, expect=1).stderr
    fill_the_disk(source, out, len(whole) * 3 // 4, *flags)
    errors = offload_pack(source, "-o", out, *flags).stderr
    assert "resuming" in errors and "starting again" not in errors
    assert out.read_bytes() == out.with_name("mirror").read_bytes() == whole and source.read_bytes() == original
    assert names_beside(out) == ["mirror", "model.pack"]


@pytest.mark.parametrize("change", ["source", "options", "partial", "checkpoint"])
def test_stale_work_is_not_resumed(tmp_path, source, out, change):
    partial = fill_the_disk(source, out, source.stat().st_size // 2)
    flags = ["--zstd"] if change == "options" else []
    if change == "source":
        flip(source, source.stat().st_size // 4)
    elif change != "options":
        flip(partial, 17 if change == "checkpoint" else partial.stat().st_size // 2)
    assert "starting again" in offload_pack(source, "-o", out, *flags).stderr
    assert out.read_bytes() == make_pack(source, tmp_path / "whole.pack", *flags).read_bytes()


def test_a_model_larger_than_the_disk_is_refused_at_once(tmp_path, recorded_model, out):
    folder = shutil.copytree(recorded_model("mixtral").model, tmp_path / "source")
    shard = next(folder.glob("*.safetensors"))
    raw = shard.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    size, free = len(raw) - start, shutil.disk_usage(tmp_path).free
    hole = {"dtype": "U8", "shape": [2 * free], "data_offsets": [size, size + 2 * free]}
    header = json.dumps(json.loads(raw[8:start]) | {"model.rotary_emb.inv_freq": hole}).encode()
    shard.write_bytes(struct.pack("<Q", len(header)) + header + raw[start:])
    os.truncate(shard, shard.stat().st_size + 2 * free)
    assert "not enough free space" in offload_pack(folder, "-o", out, expect=1).stderr
    assert names_beside(out) == []


@unsanitized
def test_the_model_streams_through_little_memory(tmp_path, out):
    model = PlainModel(layers=4, experts=32, expert_width=1024, seed=None).write_gguf(tmp_path / "large.gguf")
    errors = offload_pack(model, "-o", out, "--zstd", "-t", 2).stderr
    assert float(re.search(r"peak memory ([\d.]+) MiB", errors)[1]) * MIB < model.stat().st_size / 2
    model.unlink()


def test_a_terminal_sees_the_progress_and_the_time_left(tmp_path, hub, source, out):
    hub.publish({"model.gguf": source.read_bytes()})
    hub.fail("GET /files/", times=1 << 20, delay=0.25)  # longer than between two updates of the line
    screen, terminal = pty.openpty()
    command = [BUILD / "offload-pack", SPEC, "-o", out]
    subprocess.run(command, env=hub.environment(tmp_path / "home"), stderr=terminal, check=True, timeout=60)
    assert re.search(rb"packing: \d+% of [\d.]+ MiB, [\d.]+ s left", os.read(screen, 4096))
    os.close(screen)
    os.close(terminal)


def test_nothing_but_a_pack_is_overwritten(tmp_path, source, out):
    pack, notes = make_pack(source, tmp_path / "first.pack"), tmp_path / "notes.partial"
    notes.write_text("mine")
    (tmp_path / "link").symlink_to(pack)
    before = {file: file.read_bytes() for file in (source, pack, notes)}
    for arguments, words in [
        ([source, "-o", source], "this is the source"),
        ([pack, "-o", tmp_path / "link"], "this is the source"),
        ([pack, "-o", out, "--mirror", pack], "this is the source"),
        ([pack, "-o", source], "not a pack"),
        ([pack, "-o", notes], "not a pack"),
        ([pack, "-o", tmp_path / "notes"], "not a pack"),
        ([pack, "-o", tmp_path], "not a regular file"),
        ([pack, "-o", out, "--mirror", out.parent / "../out/model.pack"], "named twice"),
        ([pack, "-o", out, "--mirror", tmp_path / "absent/mirror"], "cannot write"),
        ([notes, "-o", out], "not a GGUF"),
    ]:
        assert words in offload_pack(*arguments, expect=1).stderr
        assert names_beside(out) == []
    assert before == {file: file.read_bytes() for file in before}
    assert Pack(make_pack(source, pack, "--zstd")).raw != before[pack]


def test_two_packers_do_not_share_a_file(source, out):
    with out.with_suffix(".pack.partial").open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process" in offload_pack(source, "-o", out, expect=1).stderr
        assert names_beside(out) == ["model.pack.partial"]


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_download_is_packed_without_being_stored(tmp_path, hub, recorded_gguf, recorded_model, out, kind, flags):
    local = recorded_gguf(QUANTISED).model if kind == "gguf" else recorded_model("qwen3_moe").model
    publish(hub, local.parent if kind == "gguf" else local)
    errors = offload_pack(SPEC, "-o", out, *flags, env=hub.environment(tmp_path / "home")).stderr
    assert "SHA-256" not in errors
    assert out.read_bytes() == make_pack(local, tmp_path / "local.pack", *flags).read_bytes()
    assert not [file for file in (tmp_path / "home").rglob("*") if file.is_file()]


@pytest.mark.parametrize("flags", FLAGS)
def test_a_download_with_the_wrong_sha256_leaves_nothing(tmp_path, hub, source, out, flags):
    data = source.read_bytes()
    hub.publish({"model.gguf": data})
    hub.listing_overrides["model.gguf"] = {"lfs": {"oid": "0" * 64, "size": len(data)}}
    errors = offload_pack(SPEC, "-o", out, *flags, expect=1, env=hub.environment(tmp_path / "home")).stderr
    assert "model.gguf" in errors and "SHA-256" in errors and names_beside(out) == []


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_download_resumes_with_its_sha256(tmp_path, hub, tiny_model, out, stop):
    folder = tiny_model("mixtral", intermediate_size=512, num_hidden_layers=2, num_local_experts=8).model
    size = sum(map(len, publish(hub, folder).values()))
    assert size > 8 * MIB
    environment, partial = hub.environment(tmp_path / "home"), out.with_suffix(".pack.partial")
    started, stopped = threading.Event(), threading.Event()

    def stop_half_way():
        if not stopped.is_set() and partial.exists() and partial.stat().st_size > size // 2:
            started.wait()
            stopped.set()
            process.send_signal(stop)

    hub.fail("GET /files/", times=1 << 20, action=stop_half_way)
    with subprocess.Popen([BUILD / "offload-pack", SPEC, "-o", out], env=environment) as process:
        started.set()
    assert process.returncode == -stop and names_beside(out) == [partial.name]
    errors = offload_pack(SPEC, "-o", out, env=environment).stderr
    assert "resuming" in errors and "starting again" not in errors
    assert out.read_bytes() == make_pack(folder, tmp_path / "local.pack").read_bytes()


@pytest.mark.parametrize("damaged", [False, True])
def test_a_compressed_download_resumes_while_its_gaps_are_closed(tmp_path, hub, recorded_gguf, out, damaged):
    local, mirror, partial = recorded_gguf("mixtral").model, out.with_name("mirror"), out.with_suffix(".pack.partial")
    hub.publish({"model.gguf": local.read_bytes()})
    whole = Pack(make_pack(local, tmp_path / "local.pack", "--zstd"))
    arguments, environment = [SPEC, "-o", out, "--zstd", "--mirror", mirror], hub.environment(tmp_path / "home")
    # Nothing is read from a disk before the segments are moved, and then each once.
    stopping = {key: bad_disk(f"interrupt {len(whole.segments) * 3 // 4}")[key] for key in BAD_DISK_KEYS}
    offload_pack(*arguments, env=environment | stopping, expect=-signal.SIGINT)
    assert partial.stat().st_size > len(whole.raw)
    if damaged:
        flip(partial, *range(len(whole.raw), partial.stat().st_size, 1024))
        assert "does not read back" in offload_pack(*arguments, env=environment, expect=1).stderr
        assert names_beside(out) == []
    else:
        assert "resuming" in offload_pack(*arguments, env=environment).stderr
        assert out.read_bytes() == mirror.read_bytes() == whole.raw
