"""Files whose layout is not the plain one: Ollama's, those with extras, and those that must be refused."""

import hashlib
import json
import re
import shutil

import gguf
import numpy as np
import pytest
from family_support import assert_refused, check, check_gguf, edit, edit_gguf, moved
from gguf_output import finish
from support import offload_run


def config_of(reference):
    return json.loads((reference.model / "config.json").read_text())


def as_ollama_writes_it(folder, reference, architecture, settings, tensors):
    """A copy of an F32 GGUF under another architecture. `settings` adds lists, or with None removes keys."""
    reader = gguf.GGUFReader(reference.model)
    prefix = reader.fields["general.architecture"].contents() + "."
    writer = gguf.GGUFWriter(folder / "ollama.gguf", architecture)
    for key, field in reader.fields.items():
        if key.startswith(prefix) and key.removeprefix(prefix) not in settings:
            writer.add_key_value(f"{architecture}.{key.removeprefix(prefix)}", field.contents(), field.types[0])
    for key, value in settings.items():
        if value is not None:
            writer.add_array(f"{architecture}.{key}", value)
    plain = {tensor.name: tensor.data for tensor in reader.tensors}
    for name, values in tensors(plain).items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    finish(writer)
    return moved(reference, folder / "ollama.gguf")


def renaming(endings, extras=()):
    """Changes how names end, and puts some tensors of other models before the rest."""

    def rename(name):
        ending = name.split(".", 2)[-1]
        return name.replace(ending, endings.get(ending, ending))

    extra = dict.fromkeys(extras, np.ones((32, 32), np.float32))
    return lambda tensors: extra | {rename(name): values for name, values in tensors.items()}


def test_ollamas_gpt_oss(tmp_path, gguf_fixture):
    rename = renaming(
        {
            "attn_output.weight": "attn_out.weight",
            "attn_output.bias": "attn_out.bias",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm.weight": "ffn_norm.weight",
        }
    )

    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", part)) for part in ("attn_q", "attn_k", "attn_v")]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
        return rename(tensors)

    absent = dict.fromkeys(["rope.scaling.type", "feed_forward_length", "expert_feed_forward_length"])
    check_gguf(tmp_path, as_ollama_writes_it(tmp_path, gguf_fixture("gpt_oss"), "gptoss", absent, fuse))


def test_ollamas_qwen3_5(tmp_path, gguf_fixture):
    plain = gguf_fixture("qwen3_5_moe")
    reader = gguf.GGUFReader(plain.model)
    names = {tensor.name for tensor in reader.tensors}
    heads, layers = (reader.fields[f"qwen35moe.{key}"].contents() for key in ("attention.head_count_kv", "block_count"))
    settings = {
        "attention.head_count_kv": [heads if f"blk.{i}.attn_k.weight" in names else 0 for i in range(layers)],
        "full_attention_interval": None,
    }
    rename = renaming({"ssm_dt.bias": "ssm_dt"}, ["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"])
    check_gguf(tmp_path, as_ollama_writes_it(tmp_path, plain, "qwen35moe", settings, rename))


def test_ollamas_gemma4(tmp_path, gguf_fixture):
    extras = ["v.patch_embd.weight", "a.blk.0.ln1.weight", "model.vision_tower.std_bias"]
    rename = renaming({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, extras)
    check_gguf(tmp_path, as_ollama_writes_it(tmp_path, gguf_fixture("gemma4"), "gemma4", {}, rename))


def add_to_store(store, name, model, kinds=("license", "model")):
    digest = hashlib.sha256(model.read_bytes()).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(model, store / f"blobs/sha256-{digest}")
    layers = [
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": "sha256:" + (digest if kind == "model" else "0"),
        }
        for kind in kinds
    ]
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))


@pytest.mark.parametrize(
    "name, manifest",
    [
        ("tiny:8b", "registry.ollama.ai/library/tiny/8b"),
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("owner/tiny:8b", "registry.ollama.ai/owner/tiny/8b"),
        ("hf.co/owner/tiny-GGUF:Q8_0", "hf.co/owner/tiny-GGUF/Q8_0"),
    ],
)
def test_a_model_in_ollamas_store(tmp_path, monkeypatch, recorded_gguf, name, manifest):
    reference = recorded_gguf("qwen3")
    add_to_store(tmp_path / ".ollama/models", manifest, reference.model)
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    check(tmp_path, moved(reference, f"ollama:{name}"))


@pytest.mark.parametrize(
    "name, cause",
    [
        ("absent:1b", "ollama pull absent:1b"),
        ("", "ollama:NAME:TAG"),
        ("../tiny", "ollama:NAME:TAG"),
        ("tiny:cloud", "lists no GGUF"),
        ("tiny:tuned", "LoRA adapter"),
    ],
)
def test_what_ollamas_store_cannot_give(tmp_path, monkeypatch, recorded_gguf, name, cause):
    model = recorded_gguf("qwen3").model
    add_to_store(tmp_path, "registry.ollama.ai/library/tiny/cloud", model, ["license"])
    add_to_store(tmp_path, "registry.ollama.ai/library/tiny/tuned", model, ["model", "adapter"])
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert cause in offload_run("-m", f"ollama:{name}", "--plan", expect=1).stderr


def test_glm_4_7_flash_computes_as_deepseek_v3(tmp_path, recorded_model):
    check(tmp_path, edit(tmp_path, recorded_model("deepseek_v3"), model_type="glm4_moe_lite"))


def test_deepseek_v4_with_its_extras_for_images(tmp_path, recorded_model):
    saved = recorded_model("deepseek_v4")
    config = config_of(saved)
    bias = np.linspace(-5, 5, config["n_routed_experts"], dtype=np.float32)
    extras = {name: bias for name in ("vision.norm.weight", "aligner.w1.bias", "image_newline")}
    for layer in range(config["num_hidden_layers"]):
        extras |= {f"model.layers.{layer}.ffn.gate.{name}": bias for name in ("bias", "bias_vl")}
    check(tmp_path, edit(tmp_path, saved, arrays=lambda tensors: extras | tensors, vision_patch_size=14))


def test_dense_qwen3_5_as_mlx_converts_it(tmp_path, recorded_model):
    def convert(name, values):
        if "conv1d" in name:
            return np.ascontiguousarray(values.swapaxes(1, 2))
        return values + 1 if name.endswith("norm.weight") and "linear_attn" not in name else values

    saved = recorded_model("qwen3_5")
    check(tmp_path, edit(tmp_path, saved, arrays=lambda tensors: {k: convert(k, v) for k, v in tensors.items()}))


@pytest.mark.parametrize(
    "lost",
    ["model.norm.weight", "model.layers.1.self_attn.k_proj.weight", "model.layers.0.mlp.experts.3.up_proj.weight"],
)
def test_a_model_that_has_lost_a_tensor_is_incomplete(tmp_path, recorded_model, lost):
    def lose(tensors):
        return {name: values for name, values in tensors.items() if name != lost}

    assert_refused(edit(tmp_path, recorded_model("qwen3_moe"), arrays=lose), f"{lost} is missing", "incomplete")


@pytest.mark.parametrize("layers", [r"\d+", "1"])
def test_an_unknown_layout_is_unsupported(tmp_path, recorded_gguf, layers):
    def rename(tensors):
        return {re.sub(rf"(blk\.{layers})\.attn_k\.", r"\1.attn_kx.", name): tensors[name] for name in tensors}

    model = edit_gguf(tmp_path, recorded_gguf("qwen3_moe"), rename).model
    message = offload_run("-m", model, "--plan", expect=1).stderr
    assert "not supported" in message and "attn_kx.weight" in message and "incomplete" not in message


def test_a_stacked_matrix_with_too_few_rows(tmp_path, recorded_gguf):
    def misname(tensors):
        return {name.replace("attn_k.", "attn_qkv."): values for name, values in tensors.items()}

    assert_refused(edit_gguf(tmp_path, recorded_gguf("qwen3"), misname), "attn_qkv.weight", "do not fit")


def test_a_draft_head_is_named_as_one(tmp_path, recorded_model, recorded_gguf):
    assert_refused(edit(tmp_path, recorded_model("llama"), architectures=["LlamaForCausalLMEagle3"]), "draft head")
    assert_refused(as_ollama_writes_it(tmp_path, recorded_gguf("qwen3"), "dflash", {}, dict), "draft head")
