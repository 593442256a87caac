"""Our quantisers against ggml's. The gguf package decodes what ours write."""

import subprocess

import gguf
import numpy as np
import pytest
from support import BUILD

SMALL_BLOCKS = ["Q8_0", "Q4_0", "Q5_0"]
TYPES = [*SMALL_BLOCKS, "Q4_K", "Q5_K", "Q6_K"]

# The gguf package cannot write K-quants. These are the RMS errors of ggml_quantize_chunk, with no importance
# matrix, on sample(kind): the libggml-base of llama-cpp-python 0.3.38, called through ctypes.
GGML_ERRORS = {
    "normal": {"Q4_K": 0.001421, "Q5_K": 0.0007208, "Q6_K": 0.000356},
    "heavy tails": {"Q4_K": 0.003187, "Q5_K": 0.001617, "Q6_K": 0.0009023},
    "uneven columns": {"Q4_K": 0.005724, "Q5_K": 0.002975, "Q6_K": 0.001641},
    "positive": {"Q4_K": 0.0006751, "Q5_K": 0.0003385, "Q6_K": 0.0003042},
    "negative": {"Q4_K": 0.0003342, "Q5_K": 0.0001771, "Q6_K": 0.0003034},
}


def sample(kind):
    random, shape = np.random.RandomState(0), (64, 1024)  # this generator's stream never changes
    values = {
        "normal": random.standard_normal(shape),
        "heavy tails": random.standard_t(3, shape),
        "uneven columns": random.standard_normal(shape) * random.lognormal(0, 1, shape[1]),
        "positive": random.uniform(1, 2, shape),
        "negative": random.uniform(-2, -1, shape),
    }[kind]
    return (values * 0.02).astype(np.float32)


def round_trip(name, values):
    command = [BUILD / "tests/drivers/quantize-driver", name, str(values.shape[1])]
    blocks = np.frombuffer(subprocess.check_output(command, input=values.astype(np.float32).tobytes()), np.uint8)
    return gguf.dequantize(blocks.reshape(len(values), -1), gguf.GGMLQuantizationType[name])


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


@pytest.mark.parametrize("kind", GGML_ERRORS)
@pytest.mark.parametrize("name", TYPES)
def test_error_is_within_5_percent_of_ggmls(name, kind):
    values, ggml_type = sample(kind), gguf.GGMLQuantizationType[name]
    if name in SMALL_BLOCKS:
        values = values[:, :992]  # rows that are no multiple of 256
        theirs = rms(gguf.dequantize(gguf.quantize(values, ggml_type), ggml_type) - values)
    else:
        theirs = GGML_ERRORS[kind][name]
    assert rms(round_trip(name, values) - values) <= 1.05 * theirs


@pytest.mark.parametrize("name", TYPES)
def test_zeros_constants_and_lone_values_survive(name):
    values = np.zeros((5, 256))
    values[1], values[2], values[3, 7], values[4, 255] = 0.37, -5, 1000, -0.01
    assert (np.abs(round_trip(name, values) - values) <= 0.01 * np.abs(values).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("size", [1e-4, 1e5])
def test_scales_near_the_ends_of_float16_work(name, size):
    values = sample("normal") * (size / 0.02)
    assert rms(round_trip(name, values) - values) < 0.1 * size


@pytest.mark.parametrize("name", TYPES)
def test_values_out_of_range_saturate(name):
    extremes = np.array([np.inf, -np.inf, 3e38, -3e38, 1e12, -1e12, np.nan, 1e-44, -1e-30])
    values = np.zeros((len(extremes), 256))
    values[:, 3] = extremes
    decoded = round_trip(name, values)
    assert np.isfinite(decoded).all()
    assert (decoded[:6, 3] * np.sign(extremes[:6]) > 4e5).all()
    assert np.abs(decoded[6:]).max() < 1e-7
