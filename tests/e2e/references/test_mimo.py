"""MiMo's fused and FP8 checkpoints, at the published sizes of heads."""

import pytest
import torch
from converted_gguf import Converter
from family_support import (
    FEW_SLOTS,
    SEEDS,
    assert_refused,
    check,
    check_checkpoint,
    edit,
    moved,
    publish,
    transformers_reference,
)
from pack_support import make_pack
from quantised_layouts import LAYOUTS
from source_packages import llama_cpp
from support import assert_rows_close, evaluate, row_errors

SHARDS, TILE, LAYERS = 4, 128, 2
FP8 = {"quant_method": "fp8", "weight_block_size": [TILE, TILE]}


@pytest.fixture(scope="module")
def converter():
    return Converter(llama_cpp())


@pytest.fixture
def saved(tiny_model):
    sizes = dict(hidden_size=256, num_attention_heads=16, num_key_value_heads=SHARDS, head_dim=192, v_head_dim=128)
    kinds = dict(layer_types=["full_attention", "sliding_attention"], mlp_layer_types=["dense", "sparse"])
    return tiny_model("mimo_v2_flash", 0, num_hidden_layers=LAYERS, **sizes, **kinds)


def names_of(layer):
    return [f"model.layers.{layer}.self_attn.{part}_proj.weight" for part in ("q", "k", "v", "qkv")]


def quantise_shard(weights):
    """Gives the codes, the scales, and the values that they stand for. The scales differ widely, so that a row
    which takes another tile's is far off."""
    scales = 2.0 ** -torch.randint(3, 9, (-(-len(weights) // TILE), weights.shape[1] // TILE))
    spread = scales.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[: len(weights)]
    codes = (weights / spread).to(torch.float8_e4m3fn)
    return codes.float(), scales, codes.float() * spread


def in_shards(folder, saved, fused):
    """The published checkpoint in FP8, with the logits that transformers gives for the rounded weights."""
    stored = {}

    def round_weights(tensors):
        torch.manual_seed(0)
        for layer in range(LAYERS):
            *names, fused_name = names_of(layer)
            heights = [len(tensors[name]) // SHARDS for name in names]
            shards = zip(*(tensors[name].chunk(SHARDS) for name in names), strict=True)
            codes, scales, values = map(torch.stack, zip(*(quantise_shard(torch.cat(s)) for s in shards), strict=True))
            tensors |= {name: part.flatten(0, 1) for name, part in zip(names, values.split(heights, 1), strict=True)}
            tiles = [-(-height // TILE) for height in heights]
            parts = zip(names, codes.split(heights, 1), scales.split(tiles, 1), strict=True)
            for name, part, part_scales in [(fused_name, codes, scales)] if fused else parts:
                stored[name] = part.flatten(0, 1).to(torch.float8_e4m3fn)
                stored[name + "_scale_inv"] = part_scales.flatten(0, 1)
        return tensors

    def replace(tensors):
        return {name: tensors[name] for name in tensors if not any(name in names_of(i) for i in range(LAYERS))} | stored

    rounded = transformers_reference(edit(folder / "rounded", saved, round_weights).model, saved.tokens)
    return edit(folder, publish(folder, rounded), replace, quantization_config=FP8)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False], ids=["v2.5", "flash"])
def test_fp8_that_was_quantised_in_shards(tmp_path, saved, converter, fused):
    published = in_shards(tmp_path, saved, fused)
    check(tmp_path, published, "-b", 37, *FEW_SLOTS)
    check(tmp_path, moved(published, make_pack(published.model, tmp_path / "model.pack")))
    requantised = make_pack(published.model, tmp_path / "q8.pack", "--type", "Q8_0")
    assert_rows_close(row_errors(evaluate(tmp_path, requantised, saved.tokens).logits, published.logits), 0.3)
    if fused:  # The converter shows that this test has understood the layout.
        check(tmp_path, moved(published, converter.convert(published.model, tmp_path / "model.gguf")))
        name = names_of(0)[-1] + "_scale_inv"
        cut = edit(tmp_path / "cut", published, lambda tensors: tensors | {name: tensors[name][:-2]})
        assert_refused(cut, "qkv_proj in layer 0", "4 shards")


@pytest.mark.slow
def test_plain_fused_projections_with_mxfp4_experts_and_parts_that_are_not_run(tmp_path, saved):
    stored = {}

    def round_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            parts, tensors[name] = LAYOUTS["v4-fp4"](tensors[name])
            stored[name], stored[name + "_scale"] = (part.view(torch.uint8) for part in parts.values())
        return tensors

    def fuse(tensors):
        for layer in range(LAYERS):
            *names, fused_name = names_of(layer)
            tensors[fused_name] = torch.cat([tensors.pop(name) for name in names])
        extras = ["model.mtp.layers.0.eh_proj", "visual.merger.ln_q", "audio_encoder.projection", "speech_embeddings.0"]
        return tensors | stored | {f"{name}.weight": torch.ones(4) for name in extras}

    rounded = transformers_reference(edit(tmp_path / "rounded", saved, round_experts).model, saved.tokens)
    settings = dict(model_type="mimo_v2", vision_config={}, quantization_config=FP8 | {"store_dtype": "mxfp4"})
    model = edit(tmp_path, publish(tmp_path, rounded), fuse, **settings).model
    # FP4 weights multiply activations of 8 bits, so the logits are rounded.
    assert_rows_close(row_errors(evaluate(tmp_path, model, saved.tokens).logits, rounded.logits), 0.1)


def test_other_heads_for_the_windows_are_refused(tmp_path, recorded_model):
    assert_refused(edit(tmp_path, recorded_model("mimo_v2_flash"), swa_head_dim=16), "swa_head_dim")


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_checkpoint(tmp_path, tiny_model, seed):
    check_checkpoint(tmp_path, tiny_model("mimo_v2_flash", seed))
