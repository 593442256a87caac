"""Every family as llama.cpp's own converter and quantiser write it, against the logits that transformers recorded."""

import json
import re

import gguf
import numpy as np
import pytest
import quantised_layouts
import residual_models
import safetensors.numpy
import torch
from converted_gguf import Converter
from family_support import EXACT, FEW_SLOTS, assert_refused, check, check_gguf, edit, edit_gguf, moved, publish
from ggml_quantiser import Quantiser
from pack_support import make_pack
from source_packages import llama_cpp
from support import RECORDED, assert_rows_close, evaluate, row_errors

FAMILIES = [name for name in RECORDED if name not in ("deepseek_v4", "deepseek_v41")]


@pytest.fixture(scope="module")
def converter():
    return Converter(llama_cpp())


@pytest.fixture(scope="module")
def quantiser(tmp_path_factory):
    return Quantiser(llama_cpp(), tmp_path_factory.mktemp("quantiser"))


def check_quantised(folder, reference, quantiser):
    """The same weights as blocks and as floats differ only in that blocks multiply activations of 8 bits.

    Some of these random models magnify any rounding ten times as much as others. So the bound is a share of what
    rounding the weights did to the same model. The largest share seen is 0.26.
    """
    logits = []
    for changes in quantiser.quantise_model(reference.model):
        edited = edit_gguf(folder, reference, lambda tensors, changes=changes: tensors | changes)
        logits.append(evaluate(folder, edited.model, reference.tokens, *EXACT, *FEW_SLOTS).logits)
    of_blocks, of_floats = logits
    assert 0 < np.median(row_errors(of_blocks, of_floats)) < 0.5 * np.median(row_errors(of_floats, reference.logits))


def tensor_names(model):
    return {tensor.name.split(".", 2)[-1] for tensor in gguf.GGUFReader(model).tensors}


def with_fp4_experts(tensors):
    """The recorded matrices hold -1, 0 and 1 times a power of two, so FP4 stores them without loss."""
    for name in [name for name in tensors if ".experts." in name]:
        groups = tensors[name].unflatten(-1, (-1, 32))
        codes = 2 * (groups != 0) + 8 * (groups < 0)  # In E2M1, 2 stands for 1.0, and 8 is the sign.
        tensors[name] = quantised_layouts.pack(codes, 4, torch.int8)
        tensors[name.removesuffix("weight") + "scale"] = groups.abs().amax(-1).to(torch.float8_e8m0fnu)
    return tensors


def test_deepseek_v4(tmp_path, recorded_model, converter, quantiser):
    """The converter takes its experts only in FP4. They multiply activations of 8 bits, so the logits are rounded."""
    published = edit(tmp_path, publish(tmp_path, recorded_model("deepseek_v4")), with_fp4_experts)
    model = converter.convert(published.model, tmp_path / "model.gguf")
    assert_rows_close(row_errors(evaluate(tmp_path, model, published.tokens, *EXACT).logits, published.logits), 0.1)
    check_quantised(tmp_path, moved(published, model), quantiser)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_plain_fused_and_quantised(tmp_path, recorded_model, converter, quantiser, family):
    published = recorded_model(family)
    if family not in residual_models.FAMILIES:  # Those are recorded as they are published.
        published = publish(tmp_path, published)
    if family == "gemma4":  # Its converter cuts the embeddings to the size of this vocabulary.
        vocabulary = {"model": {"vocab": list(range(published.logits.shape[1]))}, "added_tokens": []}
        (published.model / "tokenizer.json").write_text(json.dumps(vocabulary))
    plain = moved(published, converter.convert(published.model, tmp_path / "plain.gguf"))
    check(tmp_path, plain)
    check_quantised(tmp_path, plain, quantiser)
    fused = converter.convert(published.model, tmp_path / "fused.gguf", fused=True)
    check(tmp_path, moved(published, fused), *FEW_SLOTS)


@pytest.mark.parametrize(
    "family, stacked", [("qwen2_moe", "attn_qkv.bias"), ("qwen4_exp", "hc_attn_down_inject.weight")]
)
def test_stacked_matrices_quantised_and_packed(tmp_path, recorded_model, converter, family, stacked):
    published = publish(tmp_path, recorded_model(family))
    model = converter.convert(published.model, tmp_path / "model.gguf", "MOSTLY_Q8_0", fused=True)
    assert stacked in tensor_names(model)
    logits = evaluate(tmp_path, model, published.tokens).logits
    assert_rows_close(row_errors(logits, published.logits), 0.3)
    pack = make_pack(model, tmp_path / "model.pack")
    assert np.array_equal(evaluate(tmp_path, pack, published.tokens).logits, logits)


def test_a_prediction_layer_is_passed_over_and_alone_is_called_a_draft_head(tmp_path, recorded_model, converter):
    published = publish(tmp_path, recorded_model("qwen3_5"))
    tensors = safetensors.numpy.load_file(published.model / "model.safetensors")
    norm = tensors["model.language_model.norm.weight"]
    layer = next(name for name in tensors if "q_proj" in name).partition("self_attn")[0]
    head = {name.replace(layer, "mtp.layers.0."): tensors[name] for name in tensors if name.startswith(layer)}
    head |= {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["mtp.fc.weight"] = np.ones((len(norm), 2 * len(norm)), np.float32)
    both = edit(tmp_path, published, arrays=lambda tensors: tensors | head, mtp_num_hidden_layers=1)
    whole = converter.convert(both.model, tmp_path / "whole.gguf", mtp="with")
    assert "nextn.eh_proj.weight" in tensor_names(whole)
    check(tmp_path, moved(both, whole))
    assert_refused(moved(both, converter.convert(both.model, tmp_path / "mtp.gguf", mtp="only")), "draft head")


def test_qwen4_in_fp8_with_one_scale_for_all_shards(tmp_path, recorded_model, converter):
    """The recorded matrices hold -1, 0 and 1 times a power of two, so FP8 stores them without loss."""

    def quantise(tensors):
        for name in [name for name in tensors if ".shard_" in name or re.search(r"\.[qkvo]_proj\.weight", name)]:
            values, scale = tensors[name], torch.tensor(2.0**-6)
            tensors[name] = (values / scale).to(torch.float8_e4m3fn)
            assert torch.equal(tensors[name].float() * scale, values)
            tensors[re.sub(r"\.shard_\d+", "", name) + "_scale"] = scale
        return tensors

    published = publish(tmp_path, recorded_model("qwen4_exp"))
    quantised = edit(tmp_path, published, quantise, quantization_config={"quant_method": "modelopt"})
    check_gguf(tmp_path, quantised)
    model = converter.convert(quantised.model, tmp_path / "model.gguf", "GUESSED")
    assert b"per_layer_token_embd.scale" in model.read_bytes()
    assert_rows_close(row_errors(evaluate(tmp_path, model, published.tokens, *EXACT).logits, published.logits), 0.01)
