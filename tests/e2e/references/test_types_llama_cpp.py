"""Q2_0, NVFP4 and F8_E4M3, against the converter and the gguf package in llama.cpp's source."""

import importlib
import json
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from converted_gguf import Converter
from family_support import publish
from gguf_output import finish
from pack_support import make_pack
from quantised_layouts import E2M1, LAYOUTS, pack
from safetensors.torch import load_file
from source_packages import llama_cpp
from support import BUILD, assert_rows_close, evaluate, execute, id_list, offload_run, row_errors
from test_types import QWEN, decode, named, uneven, write

# The experts' rows end inside a strip of 256 weights, as Flash-Next's 640 do.
SHAPES = QWEN | {"moe_intermediate_size": 320, "mlp_only_layers": []}
METHODS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed-tensors": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {}},
}
# Activations are rounded to 8 bits for all but FP8. This bounds an error, as a share of the logits' deviation.
ROUNDED = 0.12
SIMULATOR = "tests/gpu/simulator/offload-run-sim"


@pytest.fixture(scope="module")
def theirs():
    converter = Converter(llama_cpp())
    with converter.own_modules():
        base = importlib.import_module("conversion").ModelBase
        return SimpleNamespace(convert=converter.convert, gguf=importlib.import_module("gguf"), base=base)


@pytest.mark.parametrize("name", ["Q2_0", "NVFP4", "F8_E4M3"])
def test_random_blocks_decode_exactly(theirs, name):
    kind = theirs.gguf.GGMLQuantizationType[name]
    block_values, block_bytes = theirs.gguf.GGML_QUANT_SIZES[kind]
    rows, columns = 512, 640
    data = np.random.default_rng(0).integers(0, 256, (rows, columns // block_values * block_bytes), np.uint8)
    output = subprocess.check_output([BUILD / "tests/drivers/decode-driver", name, str(columns)], input=data.tobytes())
    with np.errstate(invalid="ignore", over="ignore"):
        expected = theirs.gguf.dequantize(data, kind)
    np.testing.assert_array_equal(np.frombuffer(output, np.float32).reshape(rows, columns), expected)


def nvfp4(theirs, weight, method, one_scale=False):
    """Returns a checkpoint's tensors for a matrix or a stack, and the values that llama.cpp takes them for."""
    largest = weight.abs().max() if one_scale else weight.abs().amax((-1, -2))
    tensor_scale = largest / (6 * 448)
    groups = (weight / tensor_scale[..., None, None]).unflatten(-1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    levels = ((groups.abs() / scales.float()[..., None])[..., None] - E2M1).abs().argmin(-1)
    codes = pack(levels + 8 * (groups < 0), 4, torch.uint8)
    blocks, _ = theirs.base._nvfp4_pack(codes.flatten(0, -2), scales.flatten(0, -2))
    values = torch.from_numpy(theirs.gguf.dequantize(blocks, theirs.gguf.GGMLQuantizationType.NVFP4))
    if method == "modelopt":
        tensors = {".weight": codes, ".weight_scale_2": tensor_scale, ".input_scale": torch.tensor(0.1)}
    else:
        tensors = {".weight_packed": codes, ".weight_global_scale": 1 / tensor_scale}
        tensors[".input_global_scale"] = torch.tensor([10.0])
    return tensors | {".weight_scale": scales}, values.reshape(weight.shape) * tensor_scale[..., None, None]


@pytest.mark.parametrize("one_scale", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_stack_of_nvfp4_decodes_wherever_it_is_cut(tmp_path, theirs, method, one_scale):
    shape = (3, 300, 320)
    parts, values = nvfp4(theirs, uneven(*shape), method, one_scale)
    model = write(tmp_path, named("w", parts), {})
    for first, count in [(0, 300), (600, 300), (450, 150), (899, 1)]:
        expected = values.flatten(0, 1)[first : first + count]
        np.testing.assert_allclose(decode(model, shape, first, count), expected, rtol=1e-6)


def quantised_checkpoint(tmp_path, reference, layout, method, chosen=r"_proj"):
    """Returns a checkpoint whose chosen matrices have a layout, and transformers' logits for their values."""
    plain = load_file(reference.model / "model.safetensors")
    stored = {}
    for name, tensor in plain.items():
        if tensor.dim() > 1 and re.search(chosen, name):
            parts, plain[name] = layout(tensor)
            stored |= named(name.removesuffix(".weight"), parts)
        else:
            stored[name] = plain[name] = tensor.half().float()  # the converter may write these as F16
    config = json.loads((reference.model / "config.json").read_text())
    decoded = transformers.AutoModelForCausalLM.from_pretrained(write(tmp_path / "plain", plain, config))
    with torch.no_grad():
        logits = decoded(torch.tensor([reference.tokens[:24]])).logits[0].numpy()
    return write(tmp_path / "quantised", stored, config | {"quantization_config": method}), logits


def check_logits(tmp_path, model, reference, expected, bound):
    """Checks both kinds of kernel, that a pack of the model gives the same bits, and the simulated GPU."""
    tokens = reference.tokens[: len(expected)]
    for chunk in [1, len(tokens)]:
        flags = ["-b", chunk, "--kv-type", "f32", "--cache-slots", 4]
        logits = evaluate(tmp_path, model, tokens, *flags).logits
        assert row_errors(logits, expected).max() < bound * expected.std()
    packed = make_pack(model, tmp_path / f"{model.name}.pack")
    np.testing.assert_array_equal(evaluate(tmp_path, packed, tokens, *flags).logits, logits)

    if not (BUILD / SIMULATOR).exists():
        pytest.skip("this build has no CUDA simulator")
    out = tmp_path / "gpu.f32"
    flags = ["--device", "cuda", "--tokens", id_list(tokens[:2]), "-n", 0, "--no-profile", "--logits-out", out]
    execute(SIMULATOR, "-m", model, "-c", 64, *flags)
    assert row_errors(np.fromfile(out, "<f4").reshape(2, -1), expected[:2]).max() < ROUNDED * expected.std()


def tensor_types(theirs, model):
    return {tensor.name: tensor.tensor_type.name for tensor in theirs.gguf.GGUFReader(model).tensors}


@pytest.mark.parametrize("method", METHODS)
def test_an_nvfp4_checkpoint_and_its_gguf(tmp_path, tiny_model, theirs, method):
    reference = tiny_model("qwen3_moe", **SHAPES)
    model, expected = quantised_checkpoint(tmp_path, reference, lambda w: nvfp4(theirs, w, method), METHODS[method])
    converted = theirs.convert(model, tmp_path / "model.gguf")
    types = tensor_types(theirs, converted)
    assert types["blk.1.ffn_up_exps.weight"] == "NVFP4" and "blk.1.ffn_up_exps.scale" in types
    for source in [model, converted]:
        check_logits(tmp_path, source, reference, expected, ROUNDED)
        requantised = make_pack(source, tmp_path / f"{source.name}.q8.pack", "--type", "Q8_0")
        logits = evaluate(tmp_path, requantised, reference.tokens[:24]).logits
        assert row_errors(logits, expected).max() < ROUNDED * expected.std()


@pytest.mark.parametrize("one_scale", [False, True])
def test_stacked_nvfp4_experts_with_gate_and_up_in_one_matrix(tmp_path, tiny_model, theirs, one_scale):
    shapes = dict(num_hidden_layers=2, hidden_size=192, num_attention_heads=6, num_key_value_heads=2, head_dim=32)
    shapes |= dict(num_local_experts=4, num_experts_per_tok=4, intermediate_size=192, tie_word_embeddings=True)
    reference = tiny_model("granitemoe", **shapes)
    model, expected = quantised_checkpoint(
        tmp_path, reference, lambda w: nvfp4(theirs, w, "modelopt", one_scale), METHODS["modelopt"], r"put_linear"
    )
    check_logits(tmp_path, model, reference, expected, ROUNDED)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_nvfp4_in_recurrent_and_latent_layers(tmp_path, tiny_model, theirs, family):
    """These layers cut, reorder or transpose their matrices, in the converter or as they are loaded."""
    published = publish(tmp_path, tiny_model(family, hidden_size=192))
    config = json.loads((published.model / "config.json").read_text())
    plain = load_file(published.model / "model.safetensors")
    stored = dict(plain)
    chosen = [name for name in plain if re.search(r"(_attn\..*proj.*|lm_head)\.weight", name)]
    chosen = [name for name in chosen if plain[name].shape[-1] % 64 == 0]
    assert any("linear_attn" in name or "kv_b_proj" in name for name in chosen)
    for name in chosen:
        parts, plain[name] = nvfp4(theirs, plain[name].float(), "modelopt")
        stored |= named(name.removesuffix(".weight"), parts)
    expected = evaluate(tmp_path, write(tmp_path / "plain", plain, config), published.tokens).logits
    model = write(tmp_path / "quantised", stored, config | {"quantization_config": METHODS["modelopt"]})
    for source in [model, theirs.convert(model, tmp_path / "model.gguf")]:
        assert_rows_close(row_errors(evaluate(tmp_path, source, published.tokens).logits, expected), 0.3)


def unscaled_fp8(weight):
    codes = weight.to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale": torch.tensor([[1.0]])}, codes.float()


@pytest.mark.parametrize("layout", [LAYOUTS["tensor-fp8"], unscaled_fp8], ids=["scaled", "unscaled"])
def test_the_gguf_of_a_per_tensor_fp8_checkpoint(tmp_path, tiny_model, theirs, layout):
    reference = tiny_model("qwen3_moe", **SHAPES)
    model, expected = quantised_checkpoint(tmp_path, reference, layout, {"quant_method": "fp8"})
    converted = theirs.convert(model, tmp_path / "model.gguf", "GUESSED")
    types = tensor_types(theirs, converted)
    assert types["blk.1.ffn_up_exps.weight"] == "F8_E4M3"
    assert ("blk.1.ffn_up_exps.scale" in types) == (layout is not unscaled_fp8)
    check_logits(tmp_path, converted, reference, expected, 1e-3)


def rewrite_gguf(theirs, source, out, change):
    """Copies a GGUF. `change` turns a tensor into a list of (name, data, type)."""
    reader = theirs.gguf.GGUFReader(source)
    writer = theirs.gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        for name, data, kind in change(tensor):
            writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return out


@pytest.mark.parametrize("scale", [None, 0.5])
def test_q2_0_experts(tmp_path, tiny_model, theirs, scale):
    kind = theirs.gguf.GGMLQuantizationType.Q2_0
    reference = tiny_model("qwen3_moe", **SHAPES)

    def rounded(weight):
        values = torch.from_numpy(theirs.gguf.dequantize(theirs.gguf.quantize(weight.numpy(), kind), kind))
        return {".weight": weight}, values

    def quantise_experts(tensor):
        if "_exps" not in tensor.name:
            return [(tensor.name, tensor.data, None)]
        scales = [(tensor.name.replace(".weight", ".scale"), np.full(4, scale, np.float32), None)] if scale else []
        return [(tensor.name, theirs.gguf.quantize(tensor.data, kind), kind), *scales]

    model, expected = quantised_checkpoint(tmp_path, reference, rounded, None, r"experts\.")
    floats = theirs.convert(model, tmp_path / "floats.gguf")
    quantised = rewrite_gguf(theirs, floats, tmp_path / "model.gguf", quantise_experts)
    if scale:
        # Only NVFP4 and F8_E4M3 take a scale, and one that is not applied must not go unnoticed.
        assert "_exps.scale" in offload_run("-m", quantised, "--tokens", 3, expect=1).stderr
    else:
        check_logits(tmp_path, quantised, reference, expected, ROUNDED)


def test_gemma_4_applies_the_scale_of_its_down_projections_once(tmp_path, gguf_fixture, theirs):
    kind = theirs.gguf.GGMLQuantizationType.F8_E4M3
    reference = gguf_fixture("gemma4")
    floats = reference.model

    def round_down_projections(tensor, keep_codes):
        if not tensor.name.endswith("ffn_down_exps.weight"):
            return [(tensor.name, tensor.data, tensor.tensor_type)]
        codes = torch.tensor(theirs.gguf.dequantize(tensor.data, tensor.tensor_type)).to(torch.float8_e4m3fn)
        if keep_codes:
            return [(tensor.name, codes.view(torch.uint8).numpy(), kind)]
        return [(tensor.name, codes.float().numpy(), None)]

    decoded = rewrite_gguf(theirs, floats, tmp_path / "decoded.gguf", lambda t: round_down_projections(t, False))
    model = rewrite_gguf(theirs, floats, tmp_path / "model.gguf", lambda t: round_down_projections(t, True))
    expected = evaluate(tmp_path, decoded, reference.tokens[:24], "--kv-type", "f32").logits
    check_logits(tmp_path, model, reference, expected, 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_an_nvfp4_config_alone_gives_a_plan(tmp_path, tiny_model, method):
    config = json.loads((tiny_model("qwen3_moe", **SHAPES).model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": METHODS[method]}))
    result = offload_run("-m", tmp_path / "config.json", "--plan")
    assert "NVFP4" in result.stdout + result.stderr
