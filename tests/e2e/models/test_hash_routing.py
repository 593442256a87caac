"""Layers that take their experts from a table of token ids."""

import numpy as np
import pytest
from family_support import assert_refused, check, edit, transformers_reference
from support import evaluate


@pytest.fixture
def hashed(tiny_model):
    kinds = ["sliding_attention"] * 4
    return tiny_model(
        "deepseek_v4", 0, num_hidden_layers=4, layer_types=kinds, num_hash_layers=4, num_experts_per_tok=3
    )


def with_table(folder, reference, layer, change):
    def apply(tensors):
        change(tensors[f"model.layers.{layer}.ffn.gate.tid2eid"])
        return tensors

    return edit(folder, reference, apply)


def test_later_layers_are_read_ahead_and_never_in_vain(tmp_path, hashed):
    def decode(slots, prefetch):
        flags = ("-n", 30, "--ignore-eos", "--cache-slots", slots, "--prefetch", prefetch, "--cache-policy", "lru")
        return evaluate(tmp_path, hashed.model, hashed.tokens[:5], *flags)

    ahead, on_demand, cramped = decode(10, "auto"), decode(10, "off"), decode(3, "auto")
    assert ahead.stats["prefetched"] > 0 and ahead.stats["prefetch_wasted"] == 0
    assert on_demand.stats["prefetched"] == 0
    assert np.array_equal(ahead.logits, on_demand.logits) and np.array_equal(ahead.logits, cramped.logits)


@pytest.mark.slow
def test_a_row_may_name_an_expert_twice(tmp_path, hashed):
    edited = with_table(tmp_path, hashed, 0, lambda table: table[:, 2].copy_(table[:, 0]))
    reference = transformers_reference(edited.model, hashed.tokens)
    for chunk in 1, 37:
        check(tmp_path, reference, "-b", chunk, "--cache-slots", 3)


@pytest.mark.parametrize("chunk", [1, 2])
@pytest.mark.parametrize("layer, entry", [(0, -1), (1, 20), (3, 1 << 16)])
def test_an_entry_that_is_no_expert_names_its_layer(tmp_path, hashed, layer, entry, chunk):
    spoilt = with_table(tmp_path, hashed, layer, lambda table: table[6, 1].fill_(entry))
    assert_refused(spoilt, f"layer {layer}", "token 6", flags=("-b", chunk))
