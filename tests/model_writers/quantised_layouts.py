"""Writes a float matrix in each quantised safetensors layout.

A layout gives the tensors, by the ending of their names, and the values that they stand for. PyTorch and
transformers decode those wherever they can.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Stored = tuple[dict[str, Tensor], Tensor]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def pack(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    codes = codes.flatten(-2).to(torch.uint8)
    return (codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(dtype)


def mlx(weight: Tensor, bits: int, group: int, dtype: torch.dtype) -> Stored:
    groups, top = weight.unflatten(-1, (-1, group)), 2**bits - 1
    biases = groups.amin(-1, keepdim=True).to(dtype)
    scales = ((groups.amax(-1, keepdim=True) - biases) / top).to(dtype)
    codes = ((groups - biases) / scales).round().clamp(0, top)
    tensors = {".weight": pack(codes, bits, torch.uint32), ".scales": scales[..., 0], ".biases": biases[..., 0]}
    return tensors, (codes * scales.float() + biases.float()).flatten(-2)


def int4(weight: Tensor, group: int | None) -> Stored:
    groups = weight.unflatten(-1, (-1, group or weight.shape[-1]))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    tensors = {
        ".weight_packed": pack(codes + 8, 4, torch.int32),
        ".weight_scale": scales[..., 0],
        ".weight_shape": torch.tensor(weight.shape),
    }
    return tensors, (codes * scales.float()).flatten(-2)


def fp8(weight: Tensor, tile: tuple[int | None, int | None], ending: str, powers: bool = False) -> Stored:
    rows, columns = weight.shape[-2:]
    tall, wide = tile[0] or rows, tile[1] or columns
    # transformers takes whole tiles only.
    padded = torch.nn.functional.pad(weight, (0, -columns % wide, 0, -rows % tall))
    tiles = padded.unflatten(-1, (-1, wide)).unflatten(-3, (-1, tall))
    scales = tiles.abs().amax((-1, -3)) / 448
    if powers:
        scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    codes = (tiles / scales.float()[..., None, :, None]).reshape(padded.shape).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {".weight": codes[..., :rows, :columns], ending: scales}, values[..., :rows, :columns]


def fp4_parts(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).log2().round().exp2()
    codes = ((groups.abs() / scales)[..., None] - E2M1).abs().argmin(-1) + 8 * (groups < 0)
    return pack(codes, 4, torch.int8), scales[..., 0].to(torch.float8_e8m0fnu)


def v4_fp4(weight: Tensor) -> Stored:
    codes, scales = fp4_parts(weight)
    return {".weight": codes, ".scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def gpt_oss_mxfp4(weight: Tensor) -> Stored:
    codes, scales = (part.view(torch.uint8) for part in fp4_parts(weight))
    blocks = codes.unflatten(-1, (-1, 16))
    stack = blocks.reshape(-1, *blocks.shape[-3:]), scales.reshape(-1, *scales.shape[-2:])
    values = convert_moe_packed_tensors(*stack, dtype=torch.float32).transpose(1, 2)
    return {"_blocks": blocks, "_scales": scales}, values.reshape(weight.shape)


def mlx_mxfp4(weight: Tensor) -> Stored:
    tensors, values = v4_fp4(weight)
    return {".weight": tensors[".weight"].view(torch.uint32), ".scales": tensors[".scale"].view(torch.uint8)}, values


LAYOUTS: dict[str, Callable[[Tensor], Stored]] = {
    "mlx-4-64-bf16": functools.partial(mlx, bits=4, group=64, dtype=torch.bfloat16),
    "mlx-4-32-f16": functools.partial(mlx, bits=4, group=32, dtype=torch.float16),
    "mlx-4-128-f32": functools.partial(mlx, bits=4, group=128, dtype=torch.float32),
    "mlx-8-64-f16": functools.partial(mlx, bits=8, group=64, dtype=torch.float16),
    "mlx-mxfp4": mlx_mxfp4,
    "block-fp8": functools.partial(fp8, tile=(128, 128), ending=".weight_scale_inv"),
    "v4-fp8": functools.partial(fp8, tile=(128, 128), ending=".scale", powers=True),
    "row-fp8": functools.partial(fp8, tile=(1, None), ending=".weight_scale"),
    "tensor-fp8": functools.partial(fp8, tile=(None, None), ending=".weight_scale"),
    "v4-fp4": v4_fp4,
    "gpt-oss-mxfp4": gpt_oss_mxfp4,
    "int4-32": functools.partial(int4, group=32),
    "int4-row": functools.partial(int4, group=None),
}
