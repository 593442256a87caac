"""The weight types against the gguf package, and offload-bench kernels."""

import json
import subprocess

import gguf
import numpy as np
import pytest
from support import BUILD, execute

DRIVER = BUILD / "tests/drivers/decode-driver"
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_1", "Q2_K", "Q3_K", "MXFP4"]
TYPES += ["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
# These are checked against the newer package in llama.cpp's source, by references/test_types_llama_cpp.py.
NEWER_TYPES = ["Q2_0", "NVFP4", "F8_E4M3"]


def bench(*arguments):
    return execute("offload-bench", "kernels", *arguments, expect=None)


def test_every_type_is_checked():
    assert subprocess.check_output([DRIVER], text=True).split() == TYPES + NEWER_TYPES


@pytest.mark.parametrize("name", TYPES)
def test_random_blocks_decode_exactly_as_in_gguf(name):
    """The bytes are arbitrary, so the scales include subnormals, infinities and NaNs."""
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rows, columns = 512, 1024
    data = np.random.default_rng(kind.value).integers(0, 256, (rows, columns // block_values * block_bytes), np.uint8)
    output = subprocess.check_output([DRIVER, name, str(columns)], input=data.tobytes())
    with np.errstate(invalid="ignore", over="ignore"):
        expected = gguf.dequantize(data, kind)
        np.testing.assert_array_equal(np.frombuffer(output, np.float32).reshape(rows, columns), expected)


@pytest.mark.parametrize(
    ("kernel", "operations_per_byte"), [("Q4_K", 2 * 256 / 144), ("BF16", 1), ("attention", 2 * 32 / 4 / 2)]
)
@pytest.mark.parametrize("flags", [[], ["--decoded"]])
def test_bench_reports_rates_that_agree_with_the_shape(kernel, operations_per_byte, flags):
    shape = ["--rows", "40", "--tokens", "1", "-c", "64"]
    result = bench("--kernel", kernel, *shape, *flags, "--milliseconds", "1", "--json")
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert {row["kernel"] for row in rows} == {kernel}
    for row in rows:
        assert row["operations_s"] / row["bytes_s"] == pytest.approx(operations_per_byte, rel=0.01)
        assert (row["bytes_s_limit"] > 0 and row["operations_s_limit"] > 0) or row["cpu_level"] == "reference"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--kernel", "Q9"], 2, "no kernel 'Q9'"),
        (["--cpu-level", "sse"], 2, "--cpu-level takes reference|avx2|avx512|neon, not 'sse'"),
        (["--columns", "96"], 2, "multiple of 256"),
        (["--tokens", "0"], 2, "--tokens takes a whole number from 1"),
        (["--tokens", "9000"], 2, "--tokens is at most 8192"),
        (["--rows", "1000000", "--milliseconds", "1"], 1, "too many to time"),
    ],
)
def test_bench_refuses_bad_requests(arguments, status, words):
    result = bench(*arguments)
    assert result.returncode == status
    assert words in result.stderr
