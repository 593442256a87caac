"""Kimi K3 and Inkling-2, beyond what the tests of every recorded model cover."""

import json
import re

import numpy as np
import pytest
from family_support import EXACT, assert_refused, check, edit
from pack_support import make_pack
from residual_models import EXPERT_WIDTH, EXPERTS, FAMILIES, WIDTH, inkling_config, write_checkpoint
from support import Reference, evaluate, execute, id_list, offload_run, row_errors

# How transformers names what the published checkpoints hold.
TRANSFORMERS_NAMES = [
    (r"model\.llm\.unembed", "lm_head"),
    (r"llm\.embed\.", "llm.embed_tokens."),
    (r"embed_norm", "embed_tokens.embed_norm"),
    (r"attn_res\.attn_queries\.(\d+)", lambda match: f"layers.{int(match[1]) + 1}.attention_input.query"),
    (r"attn_res\.mlp_queries\.(\d+)", r"layers.\1.mlp_input.query"),
    (r"attn_res\.output_query", "final_input.query"),
    (r"middle_cycle_cross_pass_", "cross_pass_messages."),
    (r"controllers\.attn\.", "controllers.q."),
    (r"controllers\.(\w+)\.(\w+)_weight", r"\1_controller.\2_proj.weight"),
    (r"attn\.w([qkvro])_\w\w\.", r"attn.\1_proj."),
    (r"gate_attn", "gate_proj"),
    (r"attn_sink_proj", "sink_proj"),
    (r"\.attn\.", ".self_attn."),
    (r"attn_sconv", "post_attention_convolution"),
    (r"mlp_sconv", "post_mlp_convolution"),
    (r"(convolution|sconv)\.weight$", r"\1.conv1d.weight"),
    (r"static_w", "static_weight"),
    (r"weight_proj", "weight_proj.weight"),
    (r"attn_norm", "input_layernorm"),
    (r"mlp_norm", "post_attention_layernorm"),
    (r"_input_norm", "_input_layernorm"),
    (r"gate\.bias", "gate.e_score_correction_bias"),
    (r"w13_weight", "gate_up_proj"),
    (r"w2_weight", "down_proj"),
    (r"model\.llm\.", "model.language_model."),
]


def test_inkling_with_the_names_of_transformers(tmp_path, recorded_model):
    def rename(tensors):
        for name in [name for name in tensors if "w13" in name]:
            tensors[name] = np.concatenate([tensors[name][:, 0::2], tensors[name][:, 1::2]], axis=1)
        for pattern, replacement in TRANSFORMERS_NAMES:
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
        return tensors

    kinds = ["hybrid_sliding" if layer in (0, 2, 4, 5) else "hybrid" for layer in range(7)]
    check(
        tmp_path,
        edit(tmp_path, recorded_model("inkling2_loop"), arrays=rename, layer_types=kinds, local_layer_ids=None),
    )


def with_every_expert(folder, source):
    """Returns a copy of a model whose tokens use all experts, with its own logits in float32.

    Rounded activations tip nearly tied routers, and in these models each such change spreads to the later tokens.
    """
    model = edit(folder / "every-expert", source, num_experts_per_tok=EXPERTS).model
    return Reference(model, source.tokens, evaluate(folder, model, source.tokens, *EXACT).logits)


def check_rounded(folder, model, source, bound=0.4):
    logits = evaluate(folder, model, source.tokens, *EXACT).logits
    assert 1e-3 < row_errors(logits, source.logits).max() < bound
    return logits


def pack_nibbles(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()


@pytest.mark.reference
def test_kimi_k3_in_mxfp4(tmp_path, recorded_model):
    def quantise(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            values = tensors.pop(name)
            tensors[name + "_packed"] = pack_nibbles(2 * (values != 0) + 8 * (values < 0))
            tensors[name + "_scale"] = (127 + values.max().log2()).byte().expand(len(values), values.shape[1] // 32)
        return tensors

    source = with_every_expert(tmp_path, recorded_model("kimi_k3"))
    method = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    model = edit(tmp_path, source, quantise, quantization_config=method).model
    check_rounded(tmp_path, model, source)


def quantise_as_published(divisor):
    """Returns an edit that stores the first layers' experts in NVFP4 and the last one's in MXFP8, without loss."""
    import torch

    def quantise(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            signs, step = tensors[name].sign(), tensors[name].max()
            # Each expert and each row gets a factor of its own, so that a scale from the wrong place shows.
            of_expert = 2.0 ** (torch.arange(len(signs)) % 3)
            of_row = 2.0 ** (torch.arange(signs.shape[1]) % 2)[:, None]
            if ".layers.6." in name:
                tensors[name] = (signs * of_row).to(torch.float8_e4m3fn)
                exponents = (127 + torch.log2(step / of_row)).expand(*signs.shape[:2], signs.shape[2] // 32)
                tensors[name + "_scale"] = exponents.to(torch.uint8)
                continue
            # In E2M1, 2 stands for 1.0, 4 for 2.0, and 8 is the sign.
            tensors[name] = pack_nibbles(2 * of_row * signs.abs() + 8 * (signs < 0))
            scales = (1 / of_row / of_expert[:, None, None]).expand(*signs.shape[:2], signs.shape[2] // 16)
            tensors[name + "_scale"] = scales.to(torch.float8_e4m3fn)
            tensors[name + "_amax"] = step * of_expert * divisor
            tensors[name + "_outer_scale_denominator"] = torch.tensor([divisor])
        return tensors | {"model.visual.proj_in.weight": torch.ones(4, 4)}

    return quantise


@pytest.mark.reference
def test_inkling_in_nvfp4_and_mxfp8(tmp_path, recorded_model):
    source = with_every_expert(tmp_path, recorded_model("inkling2_loop"))
    model = edit(tmp_path, source, quantise_as_published(2688.0)).model
    logits = check_rounded(tmp_path, model, source)
    assert np.array_equal(check_rounded(tmp_path, make_pack(model, tmp_path / "model.pack"), source), logits)
    check_rounded(tmp_path, make_pack(model, tmp_path / "q8.pack", "--expert-type", "q8_0"), source)
    assert_refused(edit(tmp_path, source, quantise_as_published(1536.0)), "is not 2688")


@pytest.mark.parametrize("family", ["kimi_k3", "inkling2_loop"])
def test_a_quantised_pack_stays_close(tmp_path, recorded_model, family):
    source = with_every_expert(tmp_path, recorded_model(family))
    pack = make_pack(source.model, tmp_path / "model.pack", "--type", "q8_0", "--expert-type", "q8_0")
    check_rounded(tmp_path, pack, source, bound=1.2)


@pytest.mark.parametrize("family", ["kimi_k3", "inkling2_loop"])
def test_a_decoded_row_is_the_same_alone_and_among_others(recorded_model, family):
    source = recorded_model(family)
    report = json.loads(execute("tests/drivers/batch-driver", source.model, id_list((source.tokens * 7)[:600])).stdout)
    assert report == {"compared": 11 * 3, "different": 0}


@pytest.mark.parametrize("family", ["kimi_k3", "inkling2_loop"])
def test_a_session_goes_on_from_its_last_whole_chunk(tmp_path, recorded_model, family):
    bad_token = 3

    def spoil(tensors):
        next(tensor for name, tensor in tensors.items() if re.search(r"\.embed(_tokens)?\.", name))[bad_token] = np.nan
        return tensors

    execute("tests/drivers/resume-driver", edit(tmp_path, recorded_model(family), arrays=spoil).model, bad_token)


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_simulated_gpu(tmp_path, recorded_model, family):
    source = recorded_model(family)
    logits, stats = tmp_path / "logits.f32", tmp_path / "stats.json"
    flags = [
        "-n",
        0,
        "-b",
        13,
        "-c",
        64,
        "--device",
        "cuda",
        "--no-profile",
        "--logits-out",
        logits,
        "--stats-json",
        stats,
    ]
    execute(
        "tests/gpu/simulator/offload-run-sim",
        "-m",
        source.model,
        "--tokens",
        id_list(source.tokens[:27]),
        *EXACT,
        *flags,
    )
    gpu = json.loads(stats.read_text())["gpu"]
    assert gpu["cpu_layers"] == 0 and gpu["head"]
    assert row_errors(np.fromfile(logits, "<f4").reshape(27, -1), source.logits[:27]).max() < 1e-3


LOOP = inkling_config(looped=True)["text_config"]["loop_config"]


def test_more_loops_take_no_more_memory_for_weights(tmp_path):
    def planned_sizes(loops):
        config = inkling_config(looped=True)
        config["text_config"] |= {"hidden_size": 2048, "loop_config": LOOP | {"num_passes": loops}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        plan = offload_run("-m", tmp_path, "--plan", "--ram-speed", 10).stdout
        return re.search(
            r"(7 of them.* in all).*(dense weights +.*?iB).*(up to 84 slots, 100.0%)", plan, re.DOTALL
        ).groups()

    assert planned_sizes(2) == planned_sizes(8)


def test_an_expert_of_several_loops_is_read_once(tmp_path, recorded_model):
    source = recorded_model("inkling2_loop")
    pack = make_pack(source.model, tmp_path / "model.pack")
    stats = evaluate(
        tmp_path, pack, source.tokens, "-b", 1, "--cache-slots", 7 * EXPERTS - 1, "--prefetch", "off"
    ).stats
    expert_bytes = 3 * EXPERT_WIDTH * WIDTH * 4
    # One slot is lacking, so a few experts are read twice. The 15 runs of layers have 180 experts between them.
    assert 6 * EXPERTS < stats["prefill_bytes_read"] / expert_bytes < 8 * EXPERTS


@pytest.mark.parametrize("length", [1, 2])
def test_a_loop_shorter_than_the_look_ahead_changes_no_bit(tmp_path, length):
    """The guesses about later runs then name experts that the current run is using."""
    changes = {"n_layers_per_attn_res_block": 1, "loop_config": LOOP | {"core_end": 2 + length, "num_passes": 5}}
    model = write_checkpoint("inkling2_loop", tmp_path / "model", changes=changes)
    settings = [
        ["--preload"],
        ["--cache-slots", 4],
        ["--cache-slots", 14, "--cache-policy", "lru"],
        ["--cache-slots", 30],
    ]
    first, *others = (
        evaluate(tmp_path, model, range(5, 25), "-b", 7, "-n", 12, "--ignore-eos", "--prefetch", "on", *flags).logits
        for flags in settings
    )
    assert all(np.array_equal(first, logits) for logits in others)


@pytest.mark.parametrize(
    "family, settings, cause",
    [
        ("kimi_k3", {"activation_situ_beta": 0}, "SiTU needs a positive activation_situ_beta"),
        ("kimi_k3", {"attn_res_block_size": None}, "lacks attn_res_block_size"),
        ("kimi_k3", {"mla_use_output_gate": False}, "g_proj.weight has no place"),
        ("kimi_k3", {"num_hidden_layers": 300}, "151 earlier residuals"),
        ("kimi_k3", {"dsa_config": {"index_topk": 8}}, "dsa_config"),
        ("inkling2", {"attn_res_normalize_values": False}, "attn_res_normalize_values"),
        ("inkling2", {"unpadded_vocab_size": 400}, "more than its 320 embeddings"),
        ("inkling2", {"scoring_func": "softmax"}, "scoring_func"),
        ("inkling2", {"d_rel": 4000}, "4000 features"),
        ("inkling2", {"loop_config": LOOP}, "loop_config"),
        ("inkling2_loop", {"loop_config": LOOP | {"core_end": 5}}, "not whole blocks of 2"),
        ("inkling2_loop", {"loop_config": LOOP | {"num_passes": 4000000}}, "caches and recurrent states"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_refused_configs(tmp_path, recorded_model, family, settings, cause):
    assert_refused(edit(tmp_path, recorded_model(family), **settings), cause)
