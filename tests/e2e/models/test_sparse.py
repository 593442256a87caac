"""The families whose attention sees chosen or compressed keys, against transformers."""

import json
import re

import numpy as np
import pytest
from family_support import EXACT, FEW_SLOTS, SEEDS, assert_refused, check, check_checkpoint, check_gguf, edit, publish
from pack_reader import Pack
from pack_support import assert_same_logits, make_pack
from support import Reference, assert_rows_close, evaluate, execute, row_errors

SEED = SEEDS[1]  # gives GLM-5 shared indexers


def errors_of(folder, reference, *flags):
    return row_errors(evaluate(folder, reference.model, reference.tokens, *flags).logits, reference.logits)


@pytest.mark.parametrize("name", ["deepseek_v4", "glm_moe_dsa"])
def test_converted_gguf(tmp_path, gguf_fixture, name):
    check_gguf(tmp_path, gguf_fixture(name))


@pytest.mark.parametrize("chunk", [1, 37])
def test_converted_gguf_with_mxfp4_experts(tmp_path, gguf_fixture, chunk):
    assert_rows_close(errors_of(tmp_path, gguf_fixture("deepseek_v4_mxfp4"), "-b", chunk, *FEW_SLOTS), 0.3)


@pytest.mark.parametrize(
    "family, seed",
    [(family, seed) for family in ("deepseek_v4", "glm_moe_dsa") for seed in SEEDS] + [("deepseek_v32", 0)],
)
@pytest.mark.slow
def test_checkpoint(tmp_path, tiny_model, family, seed):
    check_checkpoint(tmp_path, tiny_model(family, seed))


@pytest.mark.parametrize("name", ["deepseek_v4", "glm_moe_dsa"])
@pytest.mark.parametrize("kv_type, bound, strays", [("f16", 0.02, 0.05), ("q8_0", 0.3, 0.15)])
def test_smaller_caches_stay_close(tmp_path, gguf_fixture, name, kv_type, bound, strays):
    errors = errors_of(tmp_path, gguf_fixture(name), "--kv-type", kv_type, "-b", 37)
    assert np.median(errors) > 1e-4
    assert_rows_close(errors, bound, strays)


def test_choices_stay_with_their_tokens_in_a_long_chunk(tmp_path, gguf_fixture):
    reference = gguf_fixture("glm_moe_dsa")
    tokens = np.random.default_rng(0).integers(3, 300, 300).tolist()
    whole, ragged = (evaluate(tmp_path, reference.model, tokens, *EXACT, "-b", chunk).logits for chunk in (300, 37))
    assert np.array_equal(whole, ragged)


def store_as_published(folder, saved, fp4_experts):
    """DeepSeek-V4 in its own types, with a layer for multi-token prediction; and what transformers makes of that."""
    import torch
    import transformers
    from quantised_layouts import LAYOUTS

    quantised = {}

    def round_weights(tensors):
        for name in [name for name in tensors if re.search(r"\.(w[123]|wq_[ab]|wo_[ab]|attn\.wkv)\.weight", name)]:
            layout = "v4-fp4" if fp4_experts and ".experts." in name else "v4-fp8"
            parts, tensors[name] = LAYOUTS[layout](tensors[name])
            quantised.update({name.removesuffix(".weight") + ending: part for ending, part in parts.items()})
        return tensors

    twin = transformers.AutoModelForCausalLM.from_pretrained(edit(folder, saved, round_weights).model)
    with torch.no_grad():
        rounded = Reference(saved.model, saved.tokens, twin(torch.tensor([saved.tokens])).logits[0].numpy())
    quantised["mtp.0.attn.wq_a.weight"] = torch.zeros(4, 4)
    ratios = json.loads((publish(folder, saved).model / "config.json").read_text())["compress_ratios"]
    method = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    settings = {"quantization_config": method, "num_nextn_predict_layers": 1}
    published = publish(folder, edit(folder, rounded, lambda tensors: tensors | quantised, **settings))
    return edit(folder, published, compress_ratios=[*ratios, 0])


def test_published_fp8(tmp_path, tiny_model):
    """The output's groups are half a tile of scales tall."""
    check(tmp_path, store_as_published(tmp_path, tiny_model("deepseek_v4", SEED), False), "-b", 37, *FEW_SLOTS)


def test_published_fp8_with_fp4_experts_and_its_packs(tmp_path, tiny_model):
    published = store_as_published(tmp_path, tiny_model("deepseek_v4", SEED), True)
    assert_rows_close(errors_of(tmp_path, published, "-b", 37, *FEW_SLOTS), 0.3)
    assert_same_logits(tmp_path, published, make_pack(published.model, tmp_path / "same.pack"), *FEW_SLOTS)
    pack = make_pack(published.model, tmp_path / "q8.pack", "--type", "Q8_0")
    types = {name: tensor.type for name, tensor in Pack(pack).tensors.items()}
    kept = [types[f"layers.{name}"] for name in ("0.ffn.gate.tid2eid", "0.hc_attn_fn", "1.attn.compressor.ape")]
    assert kept == ["I64", "F32", "F32"] and types["layers.1.attn.wo_a.weight"] == types["embed.weight"] == "Q8_0"
    assert_rows_close(errors_of(tmp_path, Reference(pack, published.tokens, published.logits), *FEW_SLOTS), 0.6)


@pytest.mark.parametrize(
    "settings",
    [{"index_topk_pattern": "FSFSS"}, {"index_topk_freq": 2}, {"index_topk_freq": 3, "index_skip_topk_offset": 1}],
    ids=str,
)
def test_older_ways_to_say_which_layers_share_an_indexer(tmp_path, tiny_model, settings):
    saved = tiny_model("glm_moe_dsa", 0, num_hidden_layers=5, indexer_types=None, **settings)
    check(tmp_path, edit(tmp_path, saved, indexer_types=None, **settings))


@pytest.mark.parametrize("family", ["deepseek_v4", "glm_moe_dsa"])
def test_sessions_go_on_after_a_cancel_a_failure_or_a_restore(tmp_path, recorded_model, family):
    bad_token = 300

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][bad_token] = np.nan
        return tensors

    execute("tests/drivers/resume-driver", edit(tmp_path, recorded_model(family), arrays=spoil).model, bad_token)


def test_a_damaged_indexer_ends_the_run(tmp_path, recorded_model):
    def spoil(tensors):
        tensors["model.layers.0.self_attn.indexer.weights_proj.weight"][0, 0] = np.nan
        return tensors

    damaged = edit(tmp_path, recorded_model("glm_moe_dsa"), arrays=spoil, index_topk=1)
    assert_refused(damaged, "not finite")


def test_a_hash_table_that_names_no_expert_ends_the_run(tmp_path, recorded_model):
    def spoil(tensors):
        tensors["model.layers.0.ffn.gate.tid2eid"][6, 1] = 2**32 + 1
        return tensors

    assert_refused(edit(tmp_path, recorded_model("deepseek_v4"), arrays=spoil), "layer 0")


@pytest.mark.parametrize(
    "family, settings, cause",
    [
        ("deepseek_v4", {"layer_types": ["full_attention"] * 5}, "layer_types"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0]}, "an entry for each layer"),
        ("deepseek_v4", {"compress_rates": {"compressed_sparse_attention": 8}}, "compressed_sparse_attention"),
        ("deepseek_v4", {"hc_mult": 9}, "9 residual streams"),
        ("deepseek_v4", {"hc_sinkhorn_iters": 65536}, "65536 Sinkhorn"),
        ("deepseek_v4", {"o_groups": 7}, "7 groups"),
        ("deepseek_v4", {"qk_rope_head_dim": 200}, "rotates 200 values"),
        ("deepseek_v4", {"index_topk": 5000}, "index_topk 5000"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 5}, "no layer before it"),
        ("glm_moe_dsa", {"indexer_types": ["half"] * 5}, "'half'"),
        ("glm_moe_dsa", {"index_head_dim": 16}, "indexer heads that have 16"),
        ("glm_moe_dsa", {"q_lora_rank": None}, "q_lora_rank"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals(tmp_path, recorded_model, family, settings, cause):
    assert_refused(edit(tmp_path, recorded_model(family), **settings), cause)
