"""GLM-5.3-Flash, DeepSeek V4.1 and MiniMax-M3, beyond the tests that every recorded family goes through."""

import json
import re

import numpy as np
import pytest
from family_support import EXACT, SEEDS, assert_refused, check, check_checkpoint, edit
from support import evaluate, execute, offload_run, row_errors


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", ["glm5_next", "minimax_m3_vl"])
def test_checkpoint(tmp_path, tiny_model, family, seed):
    check_checkpoint(tmp_path, tiny_model(family, seed))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("glm5_next", {"index_topk": 96}),
        ("glm5_next", {"swiglu_limit": 100}),
        ("minimax_m3_vl", {"index_topk_blocks": 24}),
        ("minimax_m3_vl", {"swiglu_limit": 100}),
        ("deepseek_v41", {"index_topk": 7}),
        ("deepseek_v41", {"candidate_source_layer_id": -1}),
        ("deepseek_v41", {"engram_pad_token_id": 0}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_the_recorded_logits_depend_on(tmp_path, recorded_model, family, settings):
    """Otherwise, matching them would say nothing about that feature."""
    changed = edit(tmp_path, recorded_model(family), **settings)
    assert row_errors(evaluate(tmp_path, changed.model, changed.tokens, *EXACT).logits, changed.logits).max() > 0.05


@pytest.mark.parametrize("family", ["glm5_next", "minimax_m3_vl", "deepseek_v41"])
def test_sessions_go_on_after_a_cancel_a_failure_or_a_restore(tmp_path, recorded_model, family):
    bad_token = 300

    def spoil(tensors):
        name = next(name for name in tensors if name == "embed.weight" or "embed_tokens" in name)
        tensors[name][bad_token] = np.nan
        return tensors

    execute("tests/drivers/resume-driver", edit(tmp_path, recorded_model(family), arrays=spoil).model, bad_token)


@pytest.mark.parametrize(
    "family, names",
    [
        ("glm5_next", ["model.language_model.layers.3.eh_proj.weight", "model.language_model.layers.3.enorm.weight"]),
        ("deepseek_v41", ["mtp.0.main_proj.weight", "mtp.2.markov_head.embed.weight", "vision.norm.weight"]),
    ],
)
def test_draft_layers_and_towers_are_passed_over(tmp_path, recorded_model, family, names):
    extras = {name: np.ones(4, np.float32) for name in names}
    settings = {"num_nextn_predict_layers": 1, "vision_config": {}}
    check(tmp_path, edit(tmp_path, recorded_model(family), arrays=lambda tensors: tensors | extras, **settings))


def test_a_deepseek_v41_checkpoint_needs_its_tokenizer(tmp_path, recorded_model):
    copy = edit(tmp_path, recorded_model("deepseek_v41"))
    (copy.model / "tokenizer.json").unlink()
    assert_refused(copy, "n-grams need the model's own tokenizer", "no tokenizer.json")


@pytest.mark.parametrize(
    "family, settings, cause",
    [
        ("glm5_next", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ("glm5_next", {"qk_rope_head_dim": 32}, "qk_rope_head_dim"),
        ("glm5_next", {"index_topk": 25}, "no multiple"),
        ("glm5_next", {"mhc": False}, "mhc"),
        ("minimax_m3_vl", {"index_local_blocks": 0}, "one local block"),
        ("minimax_m3_vl", {"index_n_heads": 1}, "1 heads for 2 KV heads"),
        ("minimax_m3_vl", {"index_topk_blocks": 1}, "choose 1 blocks"),
        ("minimax_m3_vl", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block"),
        ("minimax_m3_vl", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("minimax_m3_vl", {"hidden_act": "gelu"}, "'gelu'"),
        ("deepseek_v41", {"compress_ratios": [0, 4, 4, 4, 1, 1, 1, 1]}, "only 0 to 2"),
        ("deepseek_v41", {"kv_source_layer_ids": [1, 3]}, "layer 4 no entries"),
        ("deepseek_v41", {"index_source_layer_ids": [1, 4, 6]}, "layer 3 no entries of 2 tokens, or no choice"),
        ("deepseek_v41", {"candidate_source_layer_id": 5}, "layer 5 picks candidates"),
        ("deepseek_v41", {"candidate_source_layer_id": 3}, "another of its compress_ratios"),
        ("deepseek_v41", {"candidate_topk_blocks": 2}, "candidate_topk_blocks"),
        ("deepseek_v41", {"engram_compressed_vocab_size": 300}, "engram_compressed_vocab_size is 300"),
        ("deepseek_v41", {"engram_vocab_size": 60}, "engram_num_embeddings"),
        ("deepseek_v41", {"engram_pad_token_id": 312}, "engram_pad_token_id"),
        ("deepseek_v41", {"gate_temp": 2}, "gate_temp"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals(tmp_path, recorded_model, family, settings, cause):
    assert_refused(edit(tmp_path, recorded_model(family), **settings), cause)


# The published models' sizes, in place of the recorded models' own.
PUBLISHED_SIZES = {
    "glm5_next": dict(
        vocab_size=154880,
        hidden_size=4096,
        num_hidden_layers=45,
        layer_types=["linear_attention" if i % 4 < 3 else "deepseek_sparse_attention" for i in range(45)],
        mlp_layer_types=["dense"] * 3 + ["sparse"] * 42,
        indexer_types=["full"] * 45,
        linear_attn_config=dict(num_heads=64, head_dim=128),
        num_attention_heads=64,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=256,
        v_head_dim=256,
        index_n_heads=32,
        index_head_dim=128,
        index_topk=2048,
        index_kpool=4,
        intermediate_size=12288,
        moe_intermediate_size=2048,
        n_routed_experts=288,
        num_experts_per_tok=8,
    ),
    "deepseek_v41": dict(
        vocab_size=129280,
        hidden_size=5120,
        num_hidden_layers=40,
        num_attention_heads=64,
        head_dim=512,
        qk_rope_head_dim=64,
        q_lora_rank=1280,
        o_groups=8,
        o_lora_rank=1024,
        sliding_window=128,
        compress_ratios=[0] * 2 + [2] * 18 + [1] * 20,
        kv_source_layer_ids=[2, 8, 14, 20],
        index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36],
        index_head_dim=128,
        index_topk=512,
        candidate_source_layer_id=20,
        candidate_topk_blocks=2048,
        candidate_block_size=8,
        engram_layer_ids=[1, 14],
        engram_num_embeddings=[384006168, 384016682],
        engram_vocab_size=16000000,
        engram_n_heads=8,
        engram_head_dim=256,
        engram_compressed_vocab_size=99092,
        moe_intermediate_size=2304,
        n_routed_experts=384,
        num_experts_per_tok=6,
    ),
    "minimax_m3_vl": dict(
        vocab_size=200064,
        hidden_size=6144,
        num_hidden_layers=60,
        layer_types=None,
        mlp_layer_types=None,
        moe_layer_freq=[0] * 3 + [1] * 57,
        sparse_attention_config=dict(
            sparse_attention_freq=[0] * 3 + [1] * 57,
            sparse_num_index_heads=4,
            sparse_index_dim=128,
            sparse_block_size=128,
            sparse_topk_blocks=16,
        ),
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        rotary_dim=64,
        dense_intermediate_size=12288,
        shared_intermediate_size=3072,
        intermediate_size=3072,
        num_local_experts=128,
        num_experts_per_tok=4,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, routing",
    [
        ("glm5_next", "42 of them choosing 8 of 288"),
        ("deepseek_v41", "40 of them choosing 6 of 384"),
        ("minimax_m3_vl", "57 of them choosing 4 of 128"),
    ],
)
def test_a_plan_at_the_published_size_fits_in_32_gib(tmp_path, recorded_model, family, routing):
    config = json.loads((recorded_model(family).model / "config.json").read_text())
    config["text_config"] |= PUBLISHED_SIZES[family] | {"max_position_embeddings": 1 << 20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = offload_run("-m", tmp_path, "--plan", "--device", "cpu", "--type", "Q4_K_M", "--mem", "32G").stdout
    assert routing in plan and 3 < float(re.search(r"dense weights +([\d.]+) GiB", plan)[1]) < 9
