"""A long prompt that goes through the model a layer at a time reads each expert once, and changes no logit."""

import json

import pytest
from support import RECORDED, evaluate, execute, id_list, offload_run


@pytest.mark.parametrize("name", RECORDED)
def test_no_bit_changes_in_any_family(tmp_path, recorded, name):
    reference = recorded(name)
    chunks, layers = (
        evaluate(
            tmp_path,
            reference.model,
            (reference.tokens * 40)[:300],
            "-n",
            3,
            "-c",
            512,
            "-b",
            256,
            "--prefill-order",
            order,
        )
        for order in ("chunks", "layers")
    )
    assert layers.logits.tobytes() == chunks.logits.tobytes()
    assert (chunks.stats["prefill_passes"], layers.stats["prefill_passes"]) == (2, 1)


def test_each_expert_is_read_once(tmp_path, recorded):
    reference, stats, traces = recorded("qwen3_moe"), {}, {}
    tokens = id_list((reference.tokens * 40)[:600])
    experts = json.loads((reference.model / "config.json").read_text())["num_local_experts"]
    for order in "chunks", "layers":
        flags = ("-n", 0, "-c", 640, "-b", 200, "--cache-slots", experts + 8, "--prefetch", "off", "--no-profile")
        outputs = ("--stats-json", tmp_path / "stats.json", "--trace-out", tmp_path / "trace")
        offload_run("-m", reference.model, "--tokens", tokens, "--prefill-order", order, *flags, *outputs)
        stats[order] = json.loads((tmp_path / "stats.json").read_text())
        traces[order] = (tmp_path / "trace").read_text()
    assert traces["layers"] == traces["chunks"]
    all_cached = evaluate(tmp_path, reference.model, (reference.tokens * 40)[:600], "-c", 640, "--prefetch", "off")
    assert stats["layers"]["prefill_bytes_read"] == all_cached.stats["prefill_bytes_read"]
    assert stats["chunks"]["prefill_bytes_read"] > 2 * stats["layers"]["prefill_bytes_read"]


@pytest.mark.parametrize("family", ["gemma4", "qwen4_exp", "deepseek_v4"])
def test_a_cancel_leaves_windows_and_recurrent_states_as_they_were(recorded, family):
    execute("tests/drivers/pieces-driver", recorded(family).model)
