"""The families with latent attention, windows or sigmoid routers, against transformers."""

import json

import numpy as np
import pytest
import spark_model
from family_support import (
    EXACT,
    SEEDS,
    assert_refused,
    check,
    check_checkpoint,
    check_chunks,
    check_gguf,
    edit,
    edit_gguf,
    moved,
    transformers_reference,
)
from pack_support import make_pack
from support import ROOT, Reference, assert_rows_close, evaluate, row_errors

FAMILIES = ["deepseek_v2", "deepseek_v3", "glm4_moe", "minimax_m2", "gpt_oss", "gemma4", "muse_glimmer"]


@pytest.mark.parametrize("name", ["deepseek_v2_lite", "deepseek_v2_grouped", *FAMILIES[1:]])
def test_converted_gguf(tmp_path, gguf_fixture, name):
    check_gguf(tmp_path, gguf_fixture(name))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3", "qwen3_5"])
def test_checkpoint(tmp_path, tiny_model, family, seed):
    check_checkpoint(tmp_path, tiny_model(family, seed))


def test_spark_against_llama_cpp(tmp_path):
    recorded = Reference.read(spark_model.write_gguf(tmp_path / "spark.gguf"), ROOT / "tests/data/spark2_5")
    ours = evaluate(tmp_path, recorded.model, recorded.tokens, *EXACT).logits
    # llama.cpp takes GELU's tanh form from a table of halves, where the model's own code has the exact one.
    assert row_errors(ours, recorded.logits).max() < 0.01
    folder = spark_model.write_folder(tmp_path / "spark")
    for model in folder, make_pack(folder, tmp_path / "spark.pack"):
        check_chunks(tmp_path, Reference(model, recorded.tokens, ours))
    assert_refused(edit(tmp_path, moved(recorded, folder), gate_attn_act_mode="silu"), "gate_attn_act_mode")


def yarn(**settings):
    usual = dict(rope_type="yarn", rope_theta=1e4, factor=16.0, original_max_position_embeddings=256)
    return {"rope_parameters": usual | settings}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, changes",
    [
        ("deepseek_v2", yarn(mscale=1.0, mscale_all_dim=0.6)),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True} | yarn()),
        (
            "deepseek_v3",
            {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "rms_norm_eps": 0.02},
        ),
        (
            "deepseek_v3",
            {"kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 10, "head_dim": 10, "v_head_dim": 7},
        ),
        ("glm4_moe", {"n_group": 2, "topk_group": 1, "n_shared_experts": 2}),
        (
            "gpt_oss",
            yarn(truncate=True)
            | {"num_hidden_layers": 3, "layer_types": ["full_attention"] + 2 * ["sliding_attention"]},
        ),
        ("gpt_oss", {"hidden_size": 288, "intermediate_size": 160, "num_hidden_layers": 2}),
        ("gemma4", {"enable_moe_block": False, "attention_k_eq_v": False, "final_logit_softcapping": None}),
        ("muse_glimmer", {"post_norm_eps": 0.3, "num_hidden_layers": 3, "layer_rope_theta": [0, 1e4, 0]}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_config_options(tmp_path, tiny_model, family, changes):
    check(tmp_path, tiny_model(family, 0, **changes), "-b", 29)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_the_reference_level_and_the_smaller_caches(tmp_path, gguf_fixture, name):
    reference = gguf_fixture(name)
    check(tmp_path, reference, "--cpu-level", "reference")
    for kv_type, bound, strays in ("f16", 0.02, 0.05), ("q8_0", 0.3, 0.15):
        outcome = evaluate(tmp_path, reference.model, reference.tokens, "--kv-type", kv_type, "-b", 37)
        assert_rows_close(row_errors(outcome.logits, reference.logits), bound, strays)


def test_latent_attention_over_several_blocks_of_tokens_and_of_heads(tmp_path, tiny_model):
    dense = dict(num_hidden_layers=1, first_k_dense_replace=1, num_attention_heads=66, num_key_value_heads=66)
    saved = tiny_model("deepseek_v3", 0, **dense, kv_lora_rank=32, qk_nope_head_dim=8, v_head_dim=8)
    check(tmp_path, transformers_reference(saved.model, saved.tokens * 4), "-b", 300)


def test_an_older_gguf_holds_the_latent_projections_in_one_matrix(tmp_path, gguf_fixture):
    def join(tensors):
        for name in [name for name in tensors if "attn_k_b" in name]:
            keys, values = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
            joined = np.concatenate([keys.transpose(0, 2, 1), values], axis=1)
            tensors[name.replace("k_b", "kv_b")] = joined.reshape(-1, joined.shape[-1])
        return tensors

    sizes = {"key_length": 96, "value_length": 32, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
    settings = {f"attention.{key}": size for key, size in sizes.items()}
    check(tmp_path, edit_gguf(tmp_path, gguf_fixture("deepseek_v3"), join, settings))


def test_a_gguf_counts_the_layers_that_predict_further_tokens(tmp_path, gguf_fixture):
    extra = {name: np.zeros(32, np.float32) for name in ("blk.3.attn_norm.weight", "blk.3.nextn.enorm.weight")}
    settings = {"block_count": 4, "nextn_predict_layers": 1}
    check(tmp_path, edit_gguf(tmp_path, gguf_fixture("glm4_moe"), lambda tensors: tensors | extra, settings))


@pytest.mark.parametrize("name", ["deepseek_v4", "glm4_moe"])
def test_a_gguf_may_state_such_layers_and_neither_hold_nor_count_them(tmp_path, gguf_fixture, name):
    check(tmp_path, edit_gguf(tmp_path, gguf_fixture(name), settings={"nextn_predict_layers": 1}))


def test_a_gguf_may_count_such_layers_and_not_hold_them(tmp_path, gguf_fixture):
    settings = {"block_count": 4, "nextn_predict_layers": 1}
    check(tmp_path, edit_gguf(tmp_path, gguf_fixture("glm4_moe"), settings=settings))


@pytest.mark.parametrize(
    "name, settings",
    [
        ("model.layers.{layers}.input_layernorm", {"num_nextn_predict_layers": 1}),
        ("model.vision_gate", {}),
        ("mtp.layers.0.input_layernorm", {}),
        ("model.layers.0.self_attn.k_scale", {}),
    ],
)
def test_nothing_is_passed_over_for_a_count_or_a_name_alone(tmp_path, recorded_model, name, settings):
    saved = recorded_model("qwen3_moe")
    name = name.format(layers=json.loads((saved.model / "config.json").read_text())["num_hidden_layers"])
    odd = edit(tmp_path, saved, arrays=lambda tensors: tensors | {name: tensors["model.norm.weight"]}, **settings)
    assert_refused(odd, f"{name} has no place")


def test_a_window_pattern_may_be_a_period(tmp_path, gguf_fixture):
    check(tmp_path, edit_gguf(tmp_path, gguf_fixture("muse_glimmer"), settings={"attention.sliding_window_pattern": 4}))


@pytest.mark.parametrize(
    "family, settings, cause",
    [
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "relu"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek_v3", {"n_group": 7}, "7 equal groups"),
        ("deepseek_v3", {"topk_group": 5}, "from 5 of 4"),
        ("deepseek_v3", {"kv_lora_rank": 2000}, "2032 values"),
        ("deepseek_v3", {"model_type": "kimi_k"}, "'kimi_k' is not supported"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "attn_type_list"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"rotary_dim": 130}, "rotates 130"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 5}, "chunked_attention"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "an entry for each layer"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"hidden_activation": "silu"}, "hidden_activation"),
        ("muse_glimmer", {"hidden_activation": "relu"}, "relu"),
    ],
)
def test_refused_options(tmp_path, recorded_model, family, settings, cause):
    assert_refused(edit(tmp_path, recorded_model(family), **settings), cause)


def test_a_latent_cache_cannot_be_rotated(recorded_model):
    assert_refused(recorded_model("deepseek_v3"), "--kv-bits 4", "latent", "q8_0", flags=("--kv-bits", 4))


@pytest.mark.parametrize(
    "name, tensor", [("deepseek_v3", "blk.3.exp_probs_b.bias"), ("gemma4", "blk.3.ffn_down_exps.scale")]
)
def test_a_damaged_router_names_its_layer(tmp_path, gguf_fixture, name, tensor):
    spoilt = edit_gguf(tmp_path, gguf_fixture(name), lambda tensors: tensors | {tensor: tensors[tensor] * np.nan})
    assert_refused(spoilt, "layer 3", "not finite")
