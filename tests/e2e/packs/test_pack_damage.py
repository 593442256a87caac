"""Damaged packs, and mirrors."""

import random
import shutil
import struct

import numpy as np
import pytest
from pack_reader import BLOCK, NO_EXPERT, Pack, resealed
from pack_support import assert_same_logits, flip, make_pack, offload_pack
from support import evaluate, id_list, offload_run


@pytest.fixture
def reference(recorded_gguf):
    return recorded_gguf("qwen3_moe")


@pytest.fixture(params=[[], ["--zstd"]], ids=["plain", "zstd"])
def path(request, tmp_path, reference):
    return make_pack(reference.model, tmp_path / "model.pack", "--mirror", tmp_path / "mirror.pack", *request.param)


@pytest.fixture
def mirror(path):
    return path.with_name("mirror.pack")


def run_error(path, reference, *flags):
    result = offload_run("-m", path, "--tokens", id_list(reference.tokens), "-n", 1, "--no-profile", *flags, expect=1)
    assert result.stdout == ""
    return result.stderr.splitlines()[-1]


def expert_offsets(pack):
    return [s.offset + s.stored_length // 2 for s in pack.segments if s.layer != NO_EXPERT]


@pytest.mark.slow
def test_verify_finds_a_flip_in_every_kind_of_region(path):
    pack = Pack(path)
    ragged = next(s for s in pack.segments if s.stored_length % BLOCK)
    index_end = BLOCK + pack.index_size
    places = [*range(0, 64, 4), 64, BLOCK - 1, BLOCK, index_end - 1, index_end, pack.segments[0].offset - 1]
    places += [ragged.offset + ragged.stored_length + step for step in (-1, 0)] + [len(pack.raw) - 1]
    places += [pack.files["header.gguf"].segments[0].offset, *random.Random(0).sample(range(len(pack.raw)), 20)]
    for place in places:
        flip(path, place)
        assert str(path) in offload_pack("--verify", path, expect=1).stderr, place
        flip(path, place)
    assert "intact" in offload_pack("--verify", path).stderr


def test_verify_names_every_damaged_place_in_every_copy(path, mirror):
    pack = Pack(path)
    flip(mirror, pack.record(1, 2)[-1].offset, pack.tensors["output_norm.weight"].segments[0].offset)
    errors = offload_pack("--verify", path, "--mirror", mirror, expect=1).stderr
    assert f"{path}: intact" in errors and f"{mirror}: damage in 2 of" in errors
    assert "blk.1.ffn_down_exps.weight; expert 2 of MoE layer 1" in errors and "(output_norm.weight)" in errors


@pytest.mark.parametrize("change", [-1, -BLOCK, -(1 << 30), 1, BLOCK])
def test_a_wrong_size_is_refused(path, reference, change):
    raw = path.read_bytes()
    path.write_bytes(raw[: max(len(raw) + change, 20)].ljust(len(raw) + change, b"\0"))
    words = "truncated" if change < 0 else "longer"
    assert words in offload_pack("--verify", path, expect=1).stderr and words in run_error(path, reference)


@pytest.mark.parametrize("io", ["auto", "threads"])
@pytest.mark.parametrize("matrix", [0, -1])
def test_a_damaged_expert_is_named_only_if_it_is_used(tmp_path, path, reference, io, matrix):
    trace = tmp_path / "trace"
    offload_run("-m", path, "--tokens", 5, "-n", 0, "--trace-out", trace)
    used = [int(expert) for expert in trace.read_text().splitlines()[1].split("\t")[2].split(",")]
    pack = Pack(path)
    flip(path, *(s.offset for s in pack.segments if s.layer == 1 and s.expert not in used))
    offload_run("-m", path, "--tokens", 5, "-n", 0, "--io", io, "--preload")
    flip(path, pack.record(1, used[0])[matrix].offset + 7)
    error = offload_run("-m", path, "--tokens", 5, "-n", 1, "--io", io, expect=1).stderr.splitlines()[-1]
    assert str(path) in error and "checksum" in error and f"expert {used[0]} of MoE layer 1" in error


@pytest.mark.parametrize("name", ["header.gguf", "blk.0.attn_q.weight", "output_norm.weight", "token_embd.weight"])
def test_damage_outside_the_experts_stops_a_run(path, reference, name):
    flip(path, *(s.offset + 1 for entry in Pack(path).entries if entry.name == name for s in entry.segments))
    error = run_error(path, reference)
    assert str(path) in error and "checksum" in error


def test_impossible_values_under_right_checksums_are_refused(path, reference):
    pack = Pack(path)
    segment = pack.record(0, 0)[0].place
    cases = [
        (8, "<I", 2, "version 2"),
        (12, "<I", 2, "impossible"),
        (24, "<Q", 1 << 40, "impossible"),
        (48, "<I", 1 << 31, "impossible"),
        (48, "<I", len(pack.entries) - 1, "do not agree"),
        (48, "<I", len(pack.entries) + 1, "ends within"),
        (52, "<I", len(pack.segments) - 1, "more segments"),
        (BLOCK, "<B", 2, "impossible"),
        (BLOCK + 1, "<B", 7, "impossible"),
        (segment, "<Q", 0, "offset"),
        (segment, "<Q", len(pack.raw), "offset"),
        (segment, "<Q", (1 << 64) - BLOCK, "offset"),
        (segment, "<Q", pack.segments[0].offset + 1, "offset"),
        (segment + 16, "<I", 1 << 30, "length"),
        (segment + 20, "<I", 1 << 23, "length"),
        (segment + 20, "<I", 0, "length"),
        (segment + 28, "<I", 2, "codec 2"),
        (pack.raw.index(b"output_norm.weight", BLOCK) - 8, "<Q", 1 << 20, "output_norm.weight"),
    ]
    for place, layout, value, words in cases:
        raw = bytearray(pack.raw)
        struct.pack_into(layout, raw, place, value)
        path.write_bytes(resealed(raw))
        assert words in run_error(path, reference) and words in offload_pack("--verify", path, expect=1).stderr


def test_random_indexes_never_crash(path, reference):
    pack, chance = Pack(path), random.Random(1)
    for _ in range(40):
        raw = bytearray(pack.raw)
        for place in chance.sample(range(BLOCK, BLOCK + pack.index_size), 2):
            raw[place] = chance.choice([0, 1, 255, raw[place] ^ 16])
        path.write_bytes(resealed(raw))
        assert offload_run("-m", path, "--tokens", "1,2", "-n", 1, expect=None).returncode in (0, 1)


def test_mirrors_are_equal_and_share_the_reads(tmp_path, path, mirror, reference):
    assert path.read_bytes() == mirror.read_bytes()
    stats = assert_same_logits(tmp_path, reference, path, "--mirror", mirror, "--cache-slots", 8).stats["pack"]
    assert len(stats["copy_bytes_read"]) == 2 and min(stats["copy_bytes_read"]) > 0 and stats["failed_copies"] == 0


HARMS = {
    "missing": lambda copy: copy.unlink(),
    "empty": lambda copy: copy.write_bytes(b""),
    "truncated": lambda copy: copy.write_bytes(copy.read_bytes()[:-BLOCK]),
    "magic": lambda copy: flip(copy, 0),
    "header": lambda copy: flip(copy, 20),
    "index": lambda copy: flip(copy, BLOCK, *expert_offsets(Pack(copy))),
    "experts": lambda copy: flip(copy, *expert_offsets(Pack(copy))),
    "everything": lambda copy: flip(copy, *(s.offset for s in Pack(copy).segments)),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("victim", ["model.pack", "mirror.pack"])
def test_a_run_carries_on_from_the_survivor(tmp_path, path, mirror, reference, harm, victim):
    HARMS[harm](tmp_path / victim)
    outcome = assert_same_logits(tmp_path, reference, path, "--mirror", mirror, "--cache-slots", 8)
    notes = [line for line in outcome.stderr.splitlines() if "carrying on" in line]
    assert len(notes) == 1 and f"{tmp_path / victim}:" in notes[0] and outcome.stats["pack"]["failed_copies"] == 1


def test_two_damaged_copies_make_up_for_each_other(tmp_path, path, mirror, reference):
    offsets = expert_offsets(Pack(path))
    flip(path, *offsets[::2])
    flip(mirror, *offsets[1::2])
    assert assert_same_logits(tmp_path, reference, path, "--mirror", mirror).stats["pack"]["failed_copies"] == 2
    flip(mirror, *offsets[::2])
    assert "every other copy failed" in run_error(path, reference, "--mirror", mirror)


@pytest.mark.parametrize("prompt", [1, 20])
@pytest.mark.parametrize("filler", [0x3C, 0xFF], ids=["wrong", "not-finite"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4", "deepseek_v4", "qwen3_next"])
def test_a_pass_that_used_a_damaged_expert_is_run_again(tmp_path, recorded_model, family, filler, prompt):
    """Experts are used before their checks end. Each copy spoils every other one, so many passes meet damage."""
    source, mirror = recorded_model(family), tmp_path / "mirror.pack"
    path = make_pack(source.model, tmp_path / "model.pack", "--mirror", mirror)
    for first, copy in enumerate([path, mirror]):
        pack = Pack(copy)
        raw = bytearray(pack.raw)
        for segment in pack.segments:
            if segment.layer != NO_EXPERT and segment.expert % 2 == first:
                raw[segment.offset : segment.offset + 64] = bytes([filler]) * 64
        copy.write_bytes(raw)
    run = [source.tokens[:prompt], "-b", 7, "-n", 24, "--ignore-eos"]
    expected = evaluate(tmp_path, source.model, *run)
    outcome = evaluate(tmp_path, path, *run, "--mirror", mirror, "--cache-slots", 6)
    assert np.array_equal(outcome.logits, expected.logits) and outcome.stats["pack"]["rereads"] > 10


def test_a_mirror_must_be_the_same_pack(tmp_path, path, reference):
    other = make_pack(reference.model, tmp_path / "other.pack", "--type", "Q8_0")
    assert "different pack" in run_error(path, reference, "--mirror", other)
    for model, copy in (path, reference.model), (reference.model, path), (tmp_path, path):
        assert "only packs can be mirrored" in run_error(model, reference, "--mirror", copy)
    flip(path, BLOCK)
    assert "different pack" in run_error(path, reference, "--mirror", other)
    assert "no copy" in run_error(tmp_path / "absent", reference, "--mirror", tmp_path / "absent too")


def test_a_run_does_not_write_over_a_pack(tmp_path, path, reference):
    copy = shutil.copy(path, tmp_path / "copy")
    assert "will not be overwritten" in run_error(path, reference, "--logits-out", copy)
    assert copy.read_bytes() == path.read_bytes()
