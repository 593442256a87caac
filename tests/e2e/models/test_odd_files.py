"""Models as people fetch, move and edit them. test_bad_models.py has those that are plainly damaged."""

import json
import shutil

import gguf
import numpy as np
import pytest
from fault_support import PAGED, answer, last_line
from gguf_output import finish
from pack_support import make_pack
from plain_model import PlainModel
from safetensors.numpy import load_file, save_file
from support import offload_run

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
PAGE = b"\n<!DOCTYPE html><html>Too many requests</html>"


def in_two_shards(folder, model):
    model.write_folder(folder)
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{1 + ('layers.1' in name)}-of-00002.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({name: data for name, data in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def folder(tmp_path):
    return in_two_shards(tmp_path / "model", PlainModel())


def refusal(model):
    result = offload_run("-m", model, *PAGED, expect=1)
    assert result.stdout == ""
    return last_line(result)


def split_gguf(folder, model):
    folder.mkdir()
    model.write_gguf(folder / "model.gguf", split_max_tensors=14)
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
@pytest.mark.parametrize("content, cause", [(POINTER, "Git LFS pointer"), (PAGE, "HTML page"), (b"", "empty")])
def test_a_failed_download_of_any_file_is_recognised(folder, name, content, cause):
    (folder / name).write_bytes(content)
    assert f"{folder / name}: " in (message := refusal(folder)) and cause in message


def test_a_shard_is_named_when_it_is_short_or_missing(folder):
    shard = folder / "model-00002-of-00002.safetensors"
    for size in (-1, 100):
        shard.write_bytes(shard.read_bytes()[:size])
        assert f"{shard}: the file is truncated" in refusal(folder)
    shard.unlink()
    assert f"{shard}: no such file" in refusal(folder)


@pytest.mark.parametrize("name", ["/etc/hostname", "a/../../b", "..", ""])
def test_an_index_cannot_lead_out_of_its_folder(folder, name):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    assert "outside the folder" in refusal(folder)


def test_parts_of_different_models(tmp_path):
    ours = split_gguf(tmp_path / "ours", PlainModel())
    shutil.copy(split_gguf(tmp_path / "deeper", PlainModel(layers=3))[1], ours[1])
    assert f"{ours[1]}: its header does not say that it is part 2 of 2" in refusal(ours[0])
    shutil.copy(split_gguf(tmp_path / "wider", PlainModel(experts=6))[1], ours[1])
    assert "config makes it" in refusal(ours[0])


def test_shards_of_different_models(tmp_path, folder):
    wider = in_two_shards(tmp_path / "wider", PlainModel(expert_width=64))
    shutil.copy(wider / "model-00002-of-00002.safetensors", folder)
    assert "model.layers.1" in (message := refusal(folder)) and "config makes it" in message


def test_a_vision_projector_is_not_a_model(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip")
    writer.add_tensor("mm.0.weight", np.zeros((4, 32), np.float32))
    finish(writer)
    assert "vision projector" in refusal(tmp_path / "mmproj.gguf")


def as_snapshot(files, root):
    """Links to blobs, as the Hugging Face cache has them."""
    snapshot = root / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    (root / "blobs").mkdir()
    for number, path in enumerate(files):
        shutil.copy(path, root / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def test_links_spaces_and_accents(tmp_path, folder):
    parts = split_gguf(tmp_path / "parts", PlainModel())
    snapshot = as_snapshot([*folder.iterdir(), *parts], tmp_path / "mes modèles %s 模型")
    expected = answer(tmp_path, folder)[0]
    for model in (snapshot, f"{snapshot}/", make_pack(snapshot, snapshot.parent / "é è.pack")):
        assert answer(tmp_path, model)[0] == expected
    assert answer(tmp_path, snapshot / parts[1].name)[0] == answer(tmp_path, parts[0])[0]
    (snapshot / parts[1].name).resolve().unlink()
    assert f"{snapshot / parts[1].name}: no such file" in refusal(snapshot / parts[0].name)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("{", '{"rope_scaling": null, "limit": [0, Infinity, -Infinity, NaN],', 1).encode(),
        lambda text: text.replace("{", f'{{"model_max_length": {10**30},', 1).encode(),
    ],
    ids=["BOM", "CRLF", "null and Infinity", "huge"],
)
def test_json_as_editors_and_python_save_it(tmp_path, folder, resave):
    expected = answer(tmp_path, folder)[0]
    for path in folder.glob("*.json"):
        path.write_bytes(resave(path.read_text()))
    assert answer(tmp_path, folder)[0] == expected


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_named(folder, name, encoding):
    (folder / name).write_bytes("{{ 1 }}".encode(encoding))
    assert f"{folder / name}: it is UTF-16" in refusal(folder)


def test_a_template_that_failed_to_download_does_not_become_the_prompt(folder):
    (folder / "chat_template.jinja").write_bytes(PAGE)
    assert "chat_template.jinja: it is an HTML page" in refusal(folder)


def test_a_template_is_not_cut_short_at_a_nul(folder):
    (folder / "chat_template.jinja").write_bytes(b"user: \0{{ messages[0].content }}")
    assert "chat_template.jinja: byte 6 is NUL" in refusal(folder)


@pytest.mark.parametrize("value", ["null", "Infinity"])
def test_a_size_that_is_no_number_is_named(folder, value):
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"hidden_size": 32', f'"hidden_size": {value}'))
    assert "hidden_size" in refusal(folder)
