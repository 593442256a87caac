"""Quantised layouts: their values, models stored in them, and the ones that are refused."""

import json
import re
import subprocess

import codebooks
import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_output import finish
from quantised_layouts import LAYOUTS, fp8, mlx
from safetensors.torch import load_file, save_file
from support import BUILD, ROOT, evaluate, execute, offload_run, row_errors

# With every expert chosen, rounding cannot change the routing.
QWEN = dict(num_hidden_layers=2, hidden_size=256, num_attention_heads=4, num_key_value_heads=2, head_dim=32)
QWEN |= dict(
    num_experts=4, num_experts_per_tok=4, moe_intermediate_size=128, mlp_only_layers=[0], intermediate_size=384
)
LOCAL = dict(num_hidden_layers=2, hidden_size=192, num_attention_heads=6, num_key_value_heads=2, head_dim=32)
LOCAL |= dict(num_local_experts=4, num_experts_per_tok=4, intermediate_size=192)
MLX = {"group_size": 64, "bits": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def named(name, parts):
    return {name + ending: tensor for ending, tensor in parts.items()}


def decode(model, shape, first, count):
    command = [BUILD / "tests/drivers/layout-driver", model, "w", *map(str, (first, count, *shape))]
    return np.frombuffer(subprocess.check_output(command), np.float32).reshape(count, -1)


def uneven(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.randn(*shape[:-1], 1, generator=generator).exp()


def test_codebooks_are_what_the_script_writes():
    assert (ROOT / "kernels/types/codebooks.c").read_text() == codebooks.source()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_decode_exactly_wherever_a_stack_is_cut(tmp_path, layout):
    shape = (3, 300, 416 if "fp8" in layout else 384)  # partial tiles on both edges
    parts, values = LAYOUTS[layout](uneven(*shape))
    model = write(tmp_path, named("w", parts), {})
    for first, count in [(0, 300), (600, 300), (450, 150), (555, 2), (899, 1)]:
        np.testing.assert_array_equal(decode(model, shape, first, count), values.flatten(0, 1)[first : first + count])


@pytest.mark.parametrize("scale", [0, 1, 127, 200, 255])
def test_every_fp8_code_means_what_it_does_in_torch(tmp_path, scale):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).reshape(8, 32)
    scale = torch.tensor(scale, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    model = write(tmp_path, {"w.weight": codes, "w.weight_scale": scale}, {})
    np.testing.assert_array_equal(decode(model, (8, 32), 0, 8), codes.float() * scale.float())


@pytest.mark.parametrize(
    "method",
    [{"weight_block_size": [16, 64]}, {"config_groups": {"group_0": {"weights": {"block_structure": [16, 64]}}}}],
)
def test_the_config_sets_the_size_of_fp8_tiles(tmp_path, method):
    parts, values = fp8(uneven(40, 96), (16, 64), ".weight_scale")
    model = write(tmp_path, named("w", parts), {"quantization_config": method})
    np.testing.assert_array_equal(decode(model, (40, 96), 0, 40), values)


def as_mlx_names_it(tensors):
    """Stacks each layer's experts under switch_mlp."""
    projections = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    renamed, stacks = {}, {}
    for name, tensor in sorted(tensors.items()):
        if match := re.fullmatch(r"(.*)\.experts\.\d\.(\w+)(\.\w+)", name):
            stack = f"{match[1]}.switch_mlp.{projections.get(match[2], match[2])}{match[3]}"
            stacks.setdefault(stack, []).append(tensor)
        elif "input_linear" in name:
            for half, part in zip(["gate", "up"], tensor.chunk(2, dim=1), strict=True):
                renamed[name.replace("input_linear", f"switch_mlp.{half}_proj")] = part
        else:
            renamed[name.replace("output_linear", "switch_mlp.down_proj")] = tensor
    return renamed | {name: torch.stack(stack) for name, stack in stacks.items()}


def quantise(reference, layout_of):
    """The model's config, its tensors with every matrix quantised, and the floats that those stand for."""
    stored, plain = {}, load_file(reference.model / "model.safetensors")
    for name, tensor in plain.items():
        if tensor.dim() == 1:
            stored[name] = tensor
        else:
            parts, plain[name] = layout_of(name)(tensor)
            stored |= named(name.removesuffix(".weight"), parts)
    return json.loads((reference.model / "config.json").read_text()), stored, plain


def check_model(tmp_path, reference, layout_of, method, exact, rename=dict):
    config, stored, plain = quantise(reference, layout_of)
    tokens = reference.tokens[:24]
    twin = transformers.AutoModelForCausalLM.from_pretrained(write(tmp_path / "plain", plain, config))
    with torch.no_grad():
        expected = twin(torch.tensor([tokens])).logits[0].numpy()
    model = write(tmp_path / "quantised", rename(stored), config | {"quantization_config": method})
    for chunk in [1, len(tokens)]:
        logits = evaluate(tmp_path, model, tokens, "-b", chunk, "--kv-type", "f32", "--cache-slots", 4).logits
        # FP8 leaves the activations alone; the other layouts round them to 8 bits.
        assert row_errors(logits, expected).max() < (1e-4 if exact else 0.12) * expected.std()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_models_give_the_logits_of_their_dequantised_weights(tmp_path, tiny_model, layout):
    methods = {"mlx": MLX, "int4": {"quant_method": "compressed-tensors"}, "gpt": {"quant_method": "mxfp4"}}
    method = methods.get(layout.split("-")[0], FP8)
    rename = as_mlx_names_it if method is MLX else dict
    check_model(tmp_path, tiny_model("qwen3_moe", **QWEN), lambda _: LAYOUTS[layout], method, "fp8" in layout, rename)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_mlx_models_may_mix_widths_and_groups(tmp_path, tiny_model, family):
    def layout_of(name):
        if re.search(r"gate\.|router|o_proj", name):
            return LAYOUTS["mlx-8-64-f16"]
        return LAYOUTS["mlx-4-32-f16" if "layers.1" in name else "mlx-4-64-bf16"]

    reference = tiny_model(family, **LOCAL, tie_word_embeddings=family == "granitemoe")
    check_model(tmp_path, reference, layout_of, MLX, False, as_mlx_names_it)


def test_fused_experts_may_part_inside_a_tile_and_activation_scales_are_ignored(tmp_path, tiny_model):
    def with_activation_scales(tensors):
        names = ["q_proj.input_scale", "k_scale"]
        return tensors | {f"model.layers.0.self_attn.{name}": torch.tensor(0.1) for name in names}

    reference = tiny_model("granitemoe", **LOCAL, tie_word_embeddings=True)
    check_model(tmp_path, reference, lambda _: LAYOUTS["block-fp8"], FP8, True, with_activation_scales)


@pytest.mark.parametrize("layout", ["mlx-4-64-bf16", "block-fp8", "gpt-oss-mxfp4", "int4-32"])
def test_a_pack_keeps_a_layout_bit_for_bit(tmp_path, tiny_model, layout):
    reference = tiny_model("granitemoe", **LOCAL, tie_word_embeddings=True)
    config, stored, _ = quantise(reference, lambda _: LAYOUTS[layout])
    model, pack, tokens = write(tmp_path / "model", stored, config), tmp_path / "model.pack", reference.tokens[:8]
    execute("offload-pack", model, "-o", pack)
    np.testing.assert_array_equal(evaluate(tmp_path, pack, tokens).logits, evaluate(tmp_path, model, tokens).logits)


def zeros(columns, dtype, rows=128):
    return torch.zeros(rows, columns, dtype=torch.float32).to(dtype)


def mlx_of(bits, groups=4):
    return {".weight": zeros(8 * bits, torch.uint32), ".scales": zeros(groups, torch.half)} | {
        ".biases": zeros(groups, torch.half)
    }


INT4 = {".weight_packed": zeros(32, torch.int32), ".weight_scale": zeros(8, torch.half)}
E4M3 = {".weight": zeros(256, torch.float8_e4m3fn)}
NVFP4 = {".weight": zeros(128, torch.uint8), ".weight_scale": zeros(16, torch.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("parts", "method", "words"),
    [
        ({".qweight": zeros(16, torch.int32)}, {"quant_method": "awq"}, "'awq'"),
        ({".qweight": zeros(16, torch.int32)}, None, "AWQ or GPTQ"),
        ({".weight": zeros(128, torch.uint8)}, {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({".weight": zeros(256, torch.int8), ".SCB": zeros(1, torch.float)}, None, "bitsandbytes"),
        *((mlx_of(bits), MLX, f"MLX {bits}-bit") for bits in [2, 3, 5, 6]),
        (mlx_of(4, groups=16), MLX, "groups of 1 x 16"),
        (mlx_of(4, groups=3), MLX, "shape of the scales of 128 x 256"),
        (mlx_of(4) | {".biases": zeros(2, torch.half)}, MLX, "is 128 x 2"),
        (mlx_of(4) | {".weight": zeros(32, torch.uint32, rows=64)}, MLX, "is 64 x 32"),
        ({".weight": zeros(32, torch.uint32), ".scales": zeros(4, torch.half)}, MLX, "no biases"),
        ({".weight": zeros(32, torch.uint32), ".scales": zeros(16, torch.uint8)}, MLX, "NVFP4"),
        (INT4 | {".weight_zero_point": zeros(8, torch.int32)}, None, "asymmetric"),
        (INT4 | {".weight_g_idx": zeros(2, torch.int32)}, None, "reordered"),
        (INT4 | {".weight_packed": zeros(64, torch.int32)}, None, "8-bit"),
        (INT4, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (NVFP4 | {".weight_scale_2": torch.ones(2)}, None, "weight_scale_2 is 2"),
        (NVFP4 | {".weight_scale_2": torch.tensor(1.0).half()}, None, "must be F32"),
        (NVFP4 | {".weight_scale_2": torch.tensor(1.0), ".weight_scale": zeros(2, torch.float)}, None, "two levels"),
        (
            NVFP4 | {".weight_scale_2": torch.tensor(1.0), ".weight_scale": zeros(8, torch.float8_e4m3fn)},
            None,
            "128 x 8",
        ),
        (NVFP4, None, "F8_E4M3 scales"),
        (E4M3, FP8, "no scales"),
        (E4M3 | {".weight_scale_inv": zeros(3, torch.float, rows=1)}, FP8, "shape of the scales"),
        (E4M3 | {".weight_scale_inv": zeros(0, torch.float, rows=128)}, FP8, "shape of the scales"),
        ({".weight": zeros(256, torch.float8_e5m2), ".weight_scale": zeros(1, torch.float)}, FP8, "F8_E5M2"),
        ({".weight": zeros(256, torch.int8), ".weight_scale": zeros(1, torch.float)}, None, "8-bit"),
    ],
)
def test_other_methods_and_broken_layouts_are_refused_by_name(tmp_path, tiny_model, parts, method, words):
    source, name = tiny_model("qwen3_moe", **QWEN).model, "model.layers.1.mlp.experts.2.up_proj"
    tensors = load_file(source / "model.safetensors")
    del tensors[f"{name}.weight"]
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    error = offload_run("-m", write(tmp_path, tensors | named(name, parts), config), "--tokens", 3, expect=1).stderr
    assert words in error and name in error


def test_experts_of_one_layer_must_share_their_grouping(tmp_path, tiny_model):
    def layout_of(name):
        return lambda weight: mlx(weight, 4, 32 if "experts.3" in name else 64, torch.half)

    config, stored, _ = quantise(tiny_model("qwen3_moe", **QWEN), layout_of)
    assert "experts 0 and 3" in offload_run("-m", write(tmp_path, stored, config), "--tokens", 3, expect=1).stderr


def random_blocks(random, kind, shape):
    """Arbitrary blocks whose values are small, and those values."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (4096, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    chosen = random.choice(blocks[(largest > 0.01) & (largest < 0.25)], np.prod(shape) // block_values)
    chosen = chosen.reshape(*shape[:-1], -1)
    return chosen, gguf.dequantize(chosen, kind)


def write_gguf(path, matrices):
    writer = gguf.GGUFWriter(path, "llama")
    counts = {"block_count": 2, "embedding_length": 256, "feed_forward_length": 256, "attention.head_count": 4}
    for key, count in (counts | {"expert_count": 2, "expert_used_count": 2}).items():
        writer.add_uint32(f"llama.{key}", count)
    for name in ["output", "blk.0.attn", "blk.0.ffn", "blk.1.attn", "blk.1.ffn"]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(256, np.float32))
    for name, (data, kind) in matrices.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    finish(writer)
    return path


def gguf_shapes():
    shapes = {"token_embd": (64, 256), "output": (64, 256)}
    for layer in ["blk.0", "blk.1"]:
        shapes |= {f"{layer}.attn_{part}": (256, 256) for part in ["q", "k", "v", "output"]}
        shapes |= {f"{layer}.ffn_{part}_exps": (2, 256, 256) for part in ["gate", "up", "down"]}
        shapes[f"{layer}.ffn_gate_inp"] = (2, 256)
    return shapes


def test_a_gguf_of_many_types_gives_the_logits_of_its_dequantised_twin(tmp_path):
    names = subprocess.check_output([BUILD / "tests/drivers/decode-driver"], text=True).split()
    names = names[names.index("Q8_0") : names.index("Q2_0")]  # the later ones are in test_types_llama_cpp.py
    kinds = [gguf.GGMLQuantizationType[name] for name in names]
    random, quantised, plain = np.random.default_rng(0), {}, {}
    for (name, shape), kind in zip(gguf_shapes().items(), reversed(kinds), strict=False):
        blocks, values = random_blocks(random, kind, shape)
        quantised[name], plain[name] = (blocks, kind), (values, None)
    tokens = list(range(3, 19))
    expected = evaluate(tmp_path, write_gguf(tmp_path / "plain.gguf", plain), tokens).logits
    model = write_gguf(tmp_path / "quantised.gguf", quantised)
    for chunk in [1, len(tokens)]:
        assert row_errors(evaluate(tmp_path, model, tokens, "-b", chunk).logits, expected).max() < 0.12 * expected.std()


def test_a_gguf_type_without_a_kernel_is_refused_by_name(tmp_path):
    matrices = {name: (np.zeros(shape, np.float32), None) for name, shape in gguf_shapes().items()}
    matrices["blk.1.attn_k"] = (np.zeros((256, 66), np.uint8), gguf.GGMLQuantizationType.TQ2_0)
    error = offload_run("-m", write_gguf(tmp_path / "model.gguf", matrices), "--tokens", 3, expect=1).stderr
    assert "blk.1.attn_k.weight has the type TQ2_0" in error
