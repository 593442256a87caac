"""The families with recurrent layers: their logits against transformers', their states, and their refusals."""

import json
import re

import numpy as np
import pytest
from family_support import assert_refused, check, check_checkpoint, check_gguf, edit, moved
from pack_support import make_pack
from safetensors.numpy import load_file
from support import assert_rows_close, evaluate, execute, offload_run, row_errors

CONVERTED = ["qwen3_5_moe", "qwen3_next", "kimi_linear"]
SEED = 103


@pytest.mark.parametrize("family", CONVERTED)
def test_converted_gguf(tmp_path, gguf_fixture, family):
    check_gguf(tmp_path, gguf_fixture(family))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [SEED - 1, SEED])
@pytest.mark.parametrize("family", [*CONVERTED, "qwen4_exp"])
def test_checkpoint(tmp_path, tiny_model, family, seed):
    check_checkpoint(tmp_path, tiny_model(family, seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen3_next", dict(linear_key_head_dim=24, linear_value_head_dim=40, linear_conv_kernel_dim=2)),
        ("qwen3_next", dict(norm_topk_prob=False, mlp_only_layers=[1], attention_bias=True)),
        ("kimi_linear", dict(q_lora_rank=64, first_k_dense_replace=2, num_expert_group=4, topk_group=2)),
        ("qwen4_exp", dict(output_gate_type="silu", hc_count=3, indexer_compress_ratio=2, norm_topk_prob=False)),
        (
            "qwen4_exp",
            dict(
                ple_layer_ids=[1, 3],
                num_hidden_layers=3,
                layer_types=["linear_attention", "full_attention", "linear_attention"],
                ngram_size=5,
                split_ngram_parts=11,
                eos_token_id=[2, 7],
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_config_options(tmp_path, tiny_model, family, changes):
    check(tmp_path, tiny_model(family, 0, **changes), "-b", 29)


@pytest.mark.slow
def test_mlx_has_added_one_to_the_norms(tmp_path, tiny_model):
    import torch

    def convert(tensors):
        for name in list(tensors):
            if name.endswith("norm.weight") and "linear_attn" not in name:
                tensors[name] += 1
            elif "conv1d" in name:
                tensors[name] = tensors[name].swapaxes(1, 2)
            elif ".experts.0." in name:
                names = (name.replace(".experts.0.", f".experts.{expert}.") for expert in range(len(tensors)))
                experts = [tensors.pop(each) for each in names if each in tensors]
                tensors[name.replace(".experts.0.", ".switch_mlp.")] = torch.stack(experts)
        return tensors

    check(tmp_path, edit(tmp_path, tiny_model("qwen3_5_moe", SEED), convert))


def test_a_gate_of_full_rank_and_padded_rates(tmp_path, recorded_model):
    """The product of the two gate matrices is the same gate, so the recorded logits still hold."""

    def convert(tensors):
        for name in list(tensors):
            if "g_a_proj" in name:
                down, up = tensors.pop(name), tensors.pop(name.replace("g_a_proj", "g_b_proj"))
                tensors[name.replace("g_a_proj", "g_proj")] = up.astype(np.float32) @ down.astype(np.float32)
            elif name.endswith("A_log"):
                tensors[name] = np.pad(tensors[name].ravel(), (0, 5))
        return tensors

    source = recorded_model("kimi_linear")
    check(tmp_path, edit(tmp_path, source, arrays=convert, linear_attn_config={"use_full_rank_gate": True}))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["kimi_linear", "qwen4_exp"])
def test_a_quantised_pack_stays_close(tmp_path, tiny_model, family):
    source = tiny_model(family, SEED)
    pack = make_pack(source.model, tmp_path / "model.pack", "--type", "q8_0", "--expert-type", "q8_0")
    assert pack.stat().st_size < 0.4 * (source.model / "model.safetensors").stat().st_size
    errors = row_errors(evaluate(tmp_path, pack, source.tokens).logits, source.logits)
    assert np.median(errors) > 1e-3
    assert_rows_close(errors, 0.4)


@pytest.mark.threaded
@pytest.mark.parametrize("family", ["kimi_linear", "qwen4_exp"])
def test_threads_slots_and_reading_change_no_bit(tmp_path, recorded_model, family):
    source = recorded_model(family)
    first, second = (
        evaluate(tmp_path, source.model, source.tokens, "-b", 70, "-n", 4, "--ignore-eos", *flags).logits
        for flags in (["-t", 1], ["-t", 3, "--cache-slots", 4, "--io", "threads", "--prefetch", "on"])
    )
    assert np.array_equal(first, second)


@pytest.mark.parametrize("family", ["qwen3_next", pytest.param("kimi_linear", marks=pytest.mark.slow), "qwen4_exp"])
def test_a_session_goes_on_from_its_last_whole_chunk(tmp_path, recorded_model, family):
    bad_token = 3

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][bad_token] = np.nan
        return tensors

    execute("tests/drivers/resume-driver", edit(tmp_path, recorded_model(family), arrays=spoil).model, bad_token)


@pytest.mark.parametrize(
    "family, settings, cause",
    [
        ("qwen3_next", {"layer_types": ["mamba"] * 5}, "'mamba'"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "cannot share 5 key heads"),
        ("qwen3_next", {"linear_key_head_dim": 512}, "512 x 32 values are not supported"),
        ("qwen3_next", {"linear_conv_kernel_dim": 17}, "over 17 tokens"),
        ("qwen3_5_moe", {"attn_output_gate": False}, "attn_output_gate"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"attn_res_block_size": 12}, "attn_res_block_size"),
        ("kimi_linear", {"layer_types": None, "linear_attn_config": {}}, "kda_layers"),
        ("kimi_linear", {"linear_lower_bound": 5}, "must be negative"),
        ("qwen4_exp", {"output_gate_type": "tanh"}, "'tanh'"),
        ("qwen4_exp", {"hc_count": 9}, "hc_count"),
        ("qwen4_exp", {"ngram_size": 40}, "ngram_size 40"),
        ("qwen4_exp", {"eos_token_id": None}, "eos_token_id"),
        ("qwen4_exp", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen4_exp", {"ngram_vocab_size_base": 1000}, "ngram_embedding.shard_"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_refused_configs(tmp_path, recorded_model, family, settings, cause):
    assert_refused(edit(tmp_path, recorded_model(family), **settings), cause)


@pytest.mark.parametrize("part, value", [("offsets", 1 << 40), ("offsets", -1), ("vocab_sizes", 0)])
def test_an_ngram_head_outside_its_table_is_refused(tmp_path, recorded_model, part, value):
    def spoil(tensors):
        next(tensor for name, tensor in tensors.items() if name.endswith("ngram_heads_" + part))[-1] = value
        return tensors

    assert_refused(edit(tmp_path, recorded_model("qwen4_exp"), arrays=spoil), "do not fit in their table")


@pytest.mark.slow
def test_a_damaged_row_of_the_ngram_table_is_noticed(tmp_path, tiny_model):
    source = tiny_model("qwen4_exp", SEED)
    pack = make_pack(source.model, tmp_path / "model.pack")
    data = bytearray(pack.read_bytes())
    for name, shard in load_file(source.model / "model.safetensors").items():
        for row in shard[::8] if "shard_" in name else []:
            data[data.index(row.tobytes()[:16])] ^= 1
    pack.write_bytes(data)
    assert_refused(moved(source, pack), "do not match their checksum")


def test_ngram_heads_may_be_described_in_32_bits(tmp_path, recorded_model):
    def narrow(tensors):
        return {name: tensor.astype(np.int32) if "ngram_heads_" in name else tensor for name, tensor in tensors.items()}

    check(tmp_path, edit(tmp_path, recorded_model("qwen4_exp"), arrays=narrow))


def test_qwen4_is_planned_from_its_config_alone(tmp_path, recorded_model):
    """The n-gram table takes no memory, though here it has 80 million rows."""
    config = json.loads((recorded_model("qwen4_exp").model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"ngram_vocab_size_base": 20_000_000}))
    assert re.search(r"dense weights +\d\.\d MiB", offload_run("-m", tmp_path, "--plan").stdout)
