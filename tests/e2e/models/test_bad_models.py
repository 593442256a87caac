"""A damaged, truncated, missing or unsupported model gets exit 1, its name and the cause."""

import json
import random
import shutil
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import QUANTISED, offload_run


def refusal(model, *words):
    result = offload_run("-m", model, "--tokens", "3,4,5", "-n", 2, "--no-profile", expect=1)
    assert result.stdout == ""
    for word in words:
        assert str(word) in result.stderr.splitlines()[-1]


def type_field(reader, name):
    """The offset of a tensor's type in the header."""
    field = next(tensor.field for tensor in reader.tensors if tensor.name == name)
    return field.offset + sum(part.nbytes for part in field.parts[:4])


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:900], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (lambda data: patched(data, 0, b"XXXX"), "not a GGUF"),
        (lambda data: patched(data, 4, struct.pack("<I", 1)), "version 1"),
        (lambda data: patched(data, 4, struct.pack(">I", 3)), "big-endian"),
        (lambda data: patched(data, 8, struct.pack("<Q", 1 << 60)), "impossibly large"),
        (lambda data: patched(data, 24, struct.pack("<Q", 1 << 40)), "impossibly large"),
        (lambda data: data.replace(b"olmoe", b"gloom"), "architecture 'gloom' is not supported"),
        (lambda data: data.replace(b"olmoe.block_count", b"olmoe.block_cuont"), "block_count"),
        (lambda data: data.replace(b"blk.1.attn_k.", b"blk.1.attn_x."), "blk.1.attn_k.weight is missing"),
    ],
)
def test_gguf(tmp_path, recorded_gguf, spoil, cause):
    model = tmp_path / "spoilt.gguf"
    model.write_bytes(spoil(recorded_gguf("olmoe").model.read_bytes()))
    refusal(model, model, cause)


def test_missing_paths(tmp_path):
    refusal(tmp_path / "absent.gguf", "absent.gguf", "no such file")
    refusal(tmp_path, tmp_path, "config.json")


def test_an_unsupported_type_is_named_with_its_tensor(tmp_path, recorded_gguf):
    source, name = recorded_gguf("olmoe").model, "blk.2.ffn_up_exps.weight"
    ternary = struct.pack("<I", gguf.GGMLQuantizationType.TQ1_0)
    (tmp_path / "model.gguf").write_bytes(
        patched(source.read_bytes(), type_field(gguf.GGUFReader(source), name), ternary)
    )
    refusal(tmp_path / "model.gguf", name, "TQ1_0")


@pytest.mark.parametrize(
    "name, cause", [("blk.1.ffn_gate_inp.weight", "router score in layer 1"), ("output.weight", "logit")]
)
def test_weights_that_are_not_numbers_give_no_text(tmp_path, recorded_gguf, name, cause):
    model = shutil.copy(recorded_gguf("olmoe").model, tmp_path / "model.gguf")
    next(tensor for tensor in gguf.GGUFReader(model, "r+").tensors if tensor.name == name).data.flat[7] = np.nan
    refusal(model, model, cause, "not finite")


def test_split_gguf(tmp_path, recorded_gguf):
    parts = [
        shutil.copyfile(p, tmp_path / p.name) for p in sorted(recorded_gguf(QUANTISED).model.parent.glob("*.gguf"))
    ]
    refusal(shutil.copyfile(parts[0], tmp_path / "renamed.gguf"), "renamed.gguf", "one of 3 parts")
    parts[2].write_bytes(parts[2].read_bytes()[:-4000])
    refusal(parts[0], parts[2], "truncated")
    shutil.copyfile(parts[1], parts[2])
    refusal(parts[0], parts[2], "part 3 of 3")
    parts[1].unlink()
    refusal(parts[0], parts[1], "no such file")


def test_bytes_of_a_damaged_header_are_escaped_in_the_message(tmp_path):
    name = b"caf\xc3\xa9\xff\xc3"
    key = b"general.architecture"
    header = struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, len(key)) + key + struct.pack("<IQ", 8, len(name)) + name
    (tmp_path / "model.gguf").write_bytes(header.ljust(128, b"\0"))
    refusal(tmp_path / "model.gguf", r"café\xff\xc3")


def check_random_damage(tmp_path, source):
    data, header = source.read_bytes(), int(gguf.GGUFReader(source).data_offset)
    rng = random.Random(0)
    for _ in range(60):
        offset = rng.randrange(header if rng.random() < 0.4 else 1600)
        (tmp_path / "model.gguf").write_bytes(patched(data, offset, bytes([rng.choice([0, 1, 127, 255])])))
        flags = ("--tokens", "3,4", "-n", 2, "--no-profile")
        result = offload_run("-m", tmp_path / "model.gguf", *flags, expect=None)
        assert result.returncode in (0, 1), (offset, result.stderr)


def test_random_damage_to_a_header_never_crashes(tmp_path, recorded_gguf):
    check_random_damage(tmp_path, recorded_gguf("qwen2_moe").model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4"])
def test_nor_does_damage_to_the_header_of_another_family(tmp_path, gguf_fixture, name):
    check_random_damage(tmp_path, gguf_fixture(name).model)


@pytest.fixture
def folder(tmp_path, recorded_model):
    return shutil.copytree(recorded_model("mixtral").model, tmp_path / "model")


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"hidden_size": 64}, "config makes it"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 2}, "model.layers.2."),
        ({"num_experts_per_tok": 23}, "chooses 23 experts"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_config(folder, changes, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    refusal(folder, folder, cause)


def test_safetensors(folder):
    weights = folder / "model.safetensors"
    refusal(weights, weights, "name its folder")
    save_file(load_file(weights) | {"model.layers.0.shared_mlp.weight": np.zeros(4, np.float32)}, weights)
    refusal(folder, "shared_mlp", "not supported")
    weights.write_bytes(weights.read_bytes()[:-1])
    refusal(folder, weights, "truncated")
    weights.unlink()
    refusal(folder, folder, "model.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "shard-2.safetensors"}}))
    refusal(folder, "shard-2.safetensors", "no such file")
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    refusal(folder, "outside the folder")
    (folder / "config.json").write_text('{"model_type":\n')
    refusal(folder, "config.json", "not valid JSON")
