"""Packs of checkpoints whose scales are tensors of their own."""

import re

import pytest
from pack_reader import NO_EXPERT, Pack
from pack_support import assert_same_logits, make_pack
from quantised_layouts import LAYOUTS
from support import Reference
from test_types import LOCAL, QWEN, as_mlx_names_it, quantise, write


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "mlx-4-64-bf16"),
        ("qwen3_moe", "block-fp8"),
        ("qwen3_moe", "gpt-oss-mxfp4"),
        ("qwen3_moe", "int4-32"),
        # Stacks in which gate and up share a tile of scales, or a single scale.
        ("granitemoe", "block-fp8"),
        ("granitemoe", "tensor-fp8"),
    ],
)
def test_scales_join_the_records_or_go_into_the_new_type(tmp_path, tiny_model, family, layout):
    reference = tiny_model(family, **(QWEN if family == "qwen3_moe" else LOCAL | {"tie_word_embeddings": True}))
    config, stored, plain = quantise(reference, lambda _: LAYOUTS[layout])
    source = write(tmp_path / "quantised", as_mlx_names_it(stored) if "mlx" in layout else stored, config)
    tokens = reference.tokens[:8]

    path = make_pack(source, tmp_path / "model.pack", "--zstd")
    assert_same_logits(tmp_path, Reference(source, tokens, None), path, "--cache-slots", 4)
    scales = [t for name, t in Pack(path).tensors.items() if "scale" in name and ("down" in name or "output_" in name)]
    assert any(segment.layer != NO_EXPERT for tensor in scales for segment in tensor.segments)

    # Quantising must give what it gives for the floats that the planes stand for. Routers stay as they are.
    def quantised_bytes(model):
        tensors = Pack(make_pack(model, tmp_path / "new.pack", "--type", "Q8_0")).tensors
        assert not [name for name in tensors if "scale" in name and not re.search("mlp.gate|router", name)]
        return sorted(tensor.data for tensor in tensors.values() if tensor.type == "Q8_0")

    twin = write(tmp_path / "plain", as_mlx_names_it(plain) if "mlx" in layout else plain, config)
    assert quantised_bytes(twin) == quantised_bytes(source)
    assert_same_logits(tmp_path, Reference(make_pack(tmp_path / "new.pack", path), tokens, None), tmp_path / "new.pack")
