"""The families with Mamba-2 layers: their logits against transformers', their states, and their refusals."""

import json
import re

import numpy as np
import pytest
from family_support import SEEDS, assert_refused, check, check_checkpoint, edit
from pack_support import make_pack
from support import assert_rows_close, evaluate, execute, offload_run, row_errors

FAMILIES = ["nemotron_h", "granitemoehybrid"]


def case_name(value):
    return value if isinstance(value, str) else next(iter(value))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoint(tmp_path, tiny_model, family, seed):
    check_checkpoint(tmp_path, tiny_model(family, seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, changes",
    [
        ("nemotron_h", dict(layers_block_type=["mamba", "mlp", "attention", "mlp"], mamba_head_dim=40, conv_kernel=2)),
        ("nemotron_h", dict(use_conv_bias=False, use_bias=True, ssm_state_size=21, n_group=4, topk_group=2)),
        ("granitemoehybrid", dict(position_embedding_type="rope", attention_bias=True, mamba_proj_bias=True)),
        ("granitemoehybrid", dict(layer_types=["mamba"] * 2, num_hidden_layers=2)),
    ],
    ids=case_name,
)
def test_config_options(tmp_path, tiny_model, family, changes):
    check(tmp_path, tiny_model(family, 0, **changes), "-b", 29)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_pack_stays_close(tmp_path, recorded_model, family):
    source = recorded_model(family)
    pack = make_pack(source.model, tmp_path / "model.pack", "--type", "q8_0", "--expert-type", "q8_0")
    errors = row_errors(evaluate(tmp_path, pack, source.tokens).logits, source.logits)
    assert np.median(errors) > 1e-3
    assert_rows_close(errors, 0.3)


@pytest.mark.threaded
def test_heads_that_are_cut_among_threads_change_no_bit(tmp_path, recorded_model):
    """Granite's recorded heads have two bands of columns, which eight threads take apart."""
    source = recorded_model("granitemoehybrid")
    first, second = (
        evaluate(tmp_path, source.model, source.tokens, "-b", 70, "-n", 4, "--ignore-eos", "-t", threads).logits
        for threads in (1, 8)
    )
    assert np.array_equal(first, second)


def test_a_session_goes_on_from_its_last_whole_chunk(tmp_path, recorded_model):
    bad_token = 3

    def spoil(tensors):
        next(tensor for name, tensor in tensors.items() if ".embedding" in name)[bad_token] = np.nan
        return tensors

    execute("tests/drivers/resume-driver", edit(tmp_path, recorded_model("nemotron_h"), arrays=spoil).model, bad_token)


@pytest.mark.parametrize(
    "family, settings, cause",
    [
        ("nemotron_h", {"layers_block_type": ["rwkv"]}, "'rwkv'"),
        (
            "nemotron_h",
            {"layers_block_type": None, "num_hidden_layers": 3, "hybrid_override_pattern": "M"},
            "each layer",
        ),
        ("nemotron_h", {"time_step_limit": [0, 100]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "'gelu'"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron_h", {"n_groups": 5}, "cannot share 5"),
        ("nemotron_h", {"block_configs": [{}]}, "Puzzle"),
        ("granitemoehybrid", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("granitemoehybrid", {"mamba_n_heads": 7}, "among 7 heads"),
    ],
    ids=case_name,
)
def test_refused_configs(tmp_path, recorded_model, family, settings, cause):
    assert_refused(edit(tmp_path, recorded_model(family), **settings), cause)


def test_nemotron_3_super_is_planned_from_its_sizes(tmp_path):
    """The model is published as having 120 billion weights, and its config spells infinity as Python does."""
    config = dict(model_type="nemotron_h", vocab_size=131072, hidden_size=4096, tie_word_embeddings=False)
    config |= dict(layers_block_type=["mamba", "moe"] * 40 + ["attention"] * 8, time_step_limit=[0, float("inf")])
    config |= dict(mamba_num_heads=128, mamba_head_dim=64, n_groups=8, ssm_state_size=128)
    config |= dict(num_attention_heads=32, num_key_value_heads=2, n_routed_experts=512, num_experts_per_tok=22)
    config |= dict(moe_latent_size=1024, moe_intermediate_size=2688, moe_shared_expert_intermediate_size=5376)
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = offload_run("-m", tmp_path, "--plan", "--device", "cpu", "--mem", "64G").stdout
    assert "40 of them choosing 22 of 512 experts" in plan
    sizes = [
        float(re.search(pattern, plan)[1]) for pattern in (r"([\d.]+) GiB of experts", r"dense weights +([\d.]+) GiB")
    ]
    assert sum(sizes) * 2**30 / 2 == pytest.approx(120e9, rel=0.01)
