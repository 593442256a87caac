"""The families' checkpoints with the storage, the prefixes and the extra tensors that they are published with."""

import json
import re

import gguf
import pytest
import torch
from family_support import FEW_SLOTS, SEEDS, check, edit, edit_gguf, moved, publish, transformers_reference
from pack_support import assert_same_logits, make_pack
from quantised_layouts import LAYOUTS
from safetensors.torch import load_file
from support import assert_rows_close, evaluate, row_errors

EXTRA = torch.zeros(4)


def stored_as(folder, saved, layout, pattern, **settings):
    """The checkpoint with its matching matrices in a layout, and transformers' logits for what they stand for."""
    stored, plain = {}, load_file(saved.model / "model.safetensors")
    for name, tensor in plain.items():
        if tensor.dim() > 1 and re.search(pattern, name):
            parts, plain[name] = LAYOUTS[layout](tensor)
            stored |= {name.removesuffix(".weight") + ending: part for ending, part in parts.items()}
        else:
            stored[name] = tensor
    expected = transformers_reference(edit(folder, saved, lambda _: plain).model, saved.tokens)
    return moved(expected, edit(folder, saved, lambda _: stored, **settings).model)


def check_rounded(folder, reference, bound, *flags, **options):
    """Rounding the activations to 8 bits can change a nearly tied route, and with it a row."""
    outcome = evaluate(folder, reference.model, reference.tokens, *FEW_SLOTS, *flags)
    assert_rows_close(row_errors(outcome.logits, reference.logits), bound, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, layout", [("deepseek_v3", "block-fp8"), ("glm4_moe", "row-fp8"), ("minimax_m2", "block-fp8")]
)
def test_fp8_with_a_layer_for_further_tokens(tmp_path, tiny_model, family, layout):
    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    saved = tiny_model(family, SEEDS[1])
    stored = stored_as(tmp_path, saved, layout, r"_proj|\.w\d", quantization_config=method)
    last = json.loads((saved.model / "config.json").read_text())["num_hidden_layers"]
    extra = {f"model.layers.{last}.eh_proj.weight": EXTRA}
    published = edit(tmp_path / "extra", publish(tmp_path, stored), lambda t: t | extra, num_nextn_predict_layers=1)
    check(tmp_path, published, *FEW_SLOTS, "-b", 37)
    check_rounded(tmp_path, published, 0.02, "-b", 1, strays=0.05)
    assert_same_logits(tmp_path, published, make_pack(published.model, tmp_path / "model.pack"))
    check_rounded(tmp_path, moved(published, make_pack(published.model, tmp_path / "q8.pack", "--type", "Q8_0")), 0.3)


@pytest.mark.slow
def test_kimi_k25_is_wrapped_and_has_int4_experts(tmp_path, tiny_model):
    method = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    stored = stored_as(
        tmp_path, tiny_model("deepseek_v3", SEEDS[0]), "int4-32", r"\.experts\.", quantization_config=method
    )
    towers = {"vision_tower.encoder.blocks.0.wo.weight": EXTRA, "mm_projector.proj.0.weight": EXTRA.clone()}
    wrapped = edit(
        tmp_path / "wrapped",
        publish(tmp_path, stored),
        lambda tensors: {f"language_model.{name}": tensor for name, tensor in tensors.items()} | towers,
        model_type="kimi_k2",
    )
    config = wrapped.model / "config.json"
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": json.loads(config.read_text())}))
    check_rounded(tmp_path, wrapped, 0.1)
    assert_same_logits(tmp_path, wrapped, make_pack(wrapped.model, tmp_path / "model.pack"))


@pytest.mark.slow
def test_gpt_oss_has_mxfp4_experts_whose_rows_alternate(tmp_path, tiny_model):
    saved = tiny_model("gpt_oss", SEEDS[0])
    stored, plain = {}, load_file(saved.model / "model.safetensors")
    for name, tensor in plain.items():
        if re.search(r"experts\.\w+_proj$", name):
            parts, values = LAYOUTS["gpt-oss-mxfp4"](tensor.transpose(1, 2).contiguous())
            stored |= {name + ending: part for ending, part in parts.items()}
            plain[name] = values.transpose(1, 2)
        else:
            stored[name] = tensor.bfloat16()
            plain[name] = stored[name].float()
    expected = transformers_reference(edit(tmp_path, saved, lambda _: plain).model, saved.tokens)
    method = {"quant_method": "mxfp4"}
    published = publish(
        tmp_path, edit(tmp_path / "stored", expected, lambda _: stored, quantization_config=method, swiglu_limit=7.0)
    )
    for flags in ("-b", 1), ("-b", 96), ("--cpu-level", "reference"):
        check_rounded(tmp_path, published, 0.1, *flags)
    assert_same_logits(tmp_path, published, make_pack(published.model, tmp_path / "model.pack"))
    check_rounded(tmp_path, moved(published, make_pack(published.model, tmp_path / "q8.pack", "--type", "Q8_0")), 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v2", "gpt_oss", "gemma4"])
def test_bfloat16_and_its_quantised_pack(tmp_path, tiny_model, family):
    saved = tiny_model(family, SEEDS[1])
    narrow = edit(tmp_path, saved, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    expected = transformers_reference(narrow.model, saved.tokens)
    check(tmp_path, expected, *FEW_SLOTS)
    check_rounded(tmp_path, moved(expected, make_pack(expected.model, tmp_path / "q8.pack", "--type", "Q8_0")), 0.3)


def test_gemma4_has_towers_beside_it(tmp_path, tiny_model):
    towers = {
        f"model.{name}.weight": EXTRA.clone() for name in ("vision_tower.norm", "embed_vision.embedding_projection")
    }
    check(tmp_path, edit(tmp_path, publish(tmp_path, tiny_model("gemma4", SEEDS[0])), lambda tensors: tensors | towers))


@pytest.mark.parametrize("layout", ["mlx-4-32-f16", "int4-row", "v4-fp4"])
def test_the_joined_latent_projection_in_any_layout(tmp_path, tiny_model, layout):
    stored = stored_as(tmp_path, tiny_model("deepseek_v3", SEEDS[0]), layout, "kv_b_proj")
    check(tmp_path, stored, *FEW_SLOTS)
    check_rounded(tmp_path, stored, 0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_the_split_latent_projections_in_any_type(tmp_path, gguf_fixture, kind):
    kind = gguf.GGMLQuantizationType[kind]

    def converted(convert):
        def apply(tensors):
            return {name: convert(t) if re.search("attn_[kv]_b", name) else t for name, t in tensors.items()}

        return edit_gguf(tmp_path, gguf_fixture("deepseek_v3"), apply)

    widened = converted(lambda tensor: gguf.dequantize(gguf.quantize(tensor, kind), kind))
    widened.logits = evaluate(tmp_path, widened.model, widened.tokens).logits
    for chunk in 1, 96:
        check_rounded(tmp_path, moved(widened, converted(lambda tensor: (tensor, kind)).model), 0.1, "-b", chunk)
