"""Model the CUDA back end's speed for Qwen3-30B-A3B Q4_K_M, without a GPU and without the weights.

The real planner, caches and launch code run against stand-ins for the GPU, the CPU and the disk, which only keep
clocks. The counts are those of the real code. The times follow from assumed constants: they are not measurements.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

GIB = 1 << 30
ROOT = Path(__file__).resolve().parents[2]
DRIVER = Path(os.environ.get("OFFLOAD_BUILD", ROOT / "build")) / "tests/gpu/model/gpu-model-driver"

# An RTX 4070 in a desktop. These are assumptions, and are never changed to make a result look better.
ASSUMED = {
    "vram_bytes_s": 504e9 * 0.85,
    "free_vram_bytes": 11.2 * GIB,
    "processors": 46,
    "bus_bytes_s": 25e9,
    "cpu_bytes_s": 55e9,
    "disk_bytes_s": 5e9,
    "gemm_operations_s": 32e12,
    # The same share of the card's peak, which is 233 TOP/s for int8 and 58.3 TFLOP/s for FP16 with float sums.
    "int8_gemm_operations_s": 32e12 * 233 / 58.3,
    "attention_operations_s": 22e12,
    "launch_s": 3.5e-6,
    "shortest_kernel_s": 2.5e-6,
    "start_latency_s": 3e-6,
    "wake_s": 3e-6,
    "other_work_s": 0.3e-3,
}
LAYERS, EXPERTS, TOP_K, WIDTH, EXPERT_WIDTH = 48, 128, 8, 2048, 768
HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 32, 4, 128, 151936
PROMPT = 512  # tokens before those that are decoded
CONTEXT, LONG_PROMPT = 8192, 32000
ALL_IN_VRAM = 24 * GIB
NAMED_CASES = ["decode_all_hits", "decode_80_percent", "decode_from_disk", "prefill_from_disk"]
DEFAULT_CASES = NAMED_CASES + [f"prefill_{tokens}" for tokens in (32, 33, 512, 4096)]

Figures = dict[str, float]


def tensors() -> list[tuple[str, Type, tuple[int, ...]]]:
    listed: list[tuple[str, Type, tuple[int, ...]]] = [
        ("token_embd", Type.Q4_K, (VOCABULARY, WIDTH)),
        ("output", Type.Q6_K, (VOCABULARY, WIDTH)),
        ("output_norm", Type.F32, (WIDTH,)),
    ]
    for layer in range(LAYERS):
        # Q4_K_M gives six bits to the first and last eighth of the layers and to every third between.
        wide = Type.Q6_K if layer < LAYERS // 8 or layer >= 7 * LAYERS // 8 or layer % 3 == 2 else Type.Q4_K
        listed += [
            (f"blk.{layer}.attn_norm", Type.F32, (WIDTH,)),
            (f"blk.{layer}.attn_q_norm", Type.F32, (HEAD_SIZE,)),
            (f"blk.{layer}.attn_k_norm", Type.F32, (HEAD_SIZE,)),
            (f"blk.{layer}.attn_q", Type.Q4_K, (HEADS * HEAD_SIZE, WIDTH)),
            (f"blk.{layer}.attn_k", Type.Q4_K, (KV_HEADS * HEAD_SIZE, WIDTH)),
            (f"blk.{layer}.attn_v", wide, (KV_HEADS * HEAD_SIZE, WIDTH)),
            (f"blk.{layer}.attn_output", Type.Q4_K, (WIDTH, HEADS * HEAD_SIZE)),
            (f"blk.{layer}.ffn_norm", Type.F32, (WIDTH,)),
            (f"blk.{layer}.ffn_gate_inp", Type.F32, (EXPERTS, WIDTH)),
            (f"blk.{layer}.ffn_gate_exps", Type.Q4_K, (EXPERTS, EXPERT_WIDTH, WIDTH)),
            (f"blk.{layer}.ffn_up_exps", Type.Q4_K, (EXPERTS, EXPERT_WIDTH, WIDTH)),
            (f"blk.{layer}.ffn_down_exps", wide, (EXPERTS, WIDTH, EXPERT_WIDTH)),
        ]
    return listed


def write_hollow_model(path: Path) -> None:
    """Write a GGUF's header, and leave a hole in the file where its weights would be."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(LAYERS)
    writer.add_context_length(40960)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    # With this the loader need not move the weights, which would touch a gigabyte of memory.
    writer.add_custom_alignment(64)
    total = 0
    for name, kind, shape in tensors():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(f"{name}.weight", byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
        total += math.prod(byte_shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 64 + total)


def measured_constants(path: Path) -> Figures:
    """Return the constants that a report of `offload-run --self-test --json` gives."""

    def rate(kernel: str, shape: str) -> Any:
        timed = [r for r in report["rates"] if r["kernel"] == kernel and shape in r["shape"] and r["tokens"] > 1]
        return timed[0]["operations_s"] if timed else None

    try:
        report = json.loads(path.read_text())
        costs = report["costs"]
        # The self-test times a launch and a wait together, so the two latencies share what is left of that.
        latency = max(costs["sync_s"] - costs["launch_s"] - costs["shortest_kernel_s"], 0) / 2
        found = {
            "vram_bytes_s": costs["vram_bytes_s"],
            "free_vram_bytes": report["free_vram_bytes"],
            "processors": report["processors"],
            "bus_bytes_s": costs["to_gpu_bytes_s"],
            "gemm_operations_s": rate("GEMM", "Q4_K"),
            "int8_gemm_operations_s": rate("the int8 GEMM", "Q4_K"),
            "attention_operations_s": rate("attention in registers", "") or rate("attention", ""),
            "launch_s": costs["launch_s"],
            "shortest_kernel_s": costs["shortest_kernel_s"],
            "start_latency_s": latency,
            "wake_s": latency,
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"gpu-model: {path} is not a whole report of --self-test --json: {error!r}")
    return {name: value for name, value in found.items() if value is not None}


class Machine:
    def __init__(self, model: Path, trace: Path, constants: Figures, decoded: int) -> None:
        self.job = {"model": str(model), "trace": str(trace), "constants": constants}
        self.constants, self.decoded = constants, decoded

    def run(self, steps: list[dict[str, int]], vram: int = 0, mem: int = 0, context: int = CONTEXT) -> Figures:
        """Return the totals of the last step. A `vram` beyond the card's makes the card larger."""
        card = {
            "CUDA_SIM_VRAM": str(max(self.constants["free_vram_bytes"], vram + GIB)),
            "CUDA_SIM_PROCESSORS": str(self.constants["processors"]),
            "XDG_CACHE_HOME": str(Path(str(self.job["model"])).parent),
        }
        job = self.job | {"mem": mem, "vram": vram, "context": context, "steps": steps}
        done = subprocess.run([DRIVER, json.dumps(job)], env=os.environ | card, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr.strip() or f"gpu-model: the driver ended with status {done.returncode}")
        totals: Figures = json.loads(done.stdout)[-1]
        (tokens,) = steps[-1].values()
        return totals | {"tok_s": tokens / totals["seconds"]}

    def decode(self, vram: int, mem: int = 0) -> Figures:
        """Return the figures for one token. The caches first learn from as many tokens as are then counted."""
        totals = self.run([{"prefill": PROMPT}, {"decode": self.decoded}, {"decode": self.decoded}], vram, mem)
        rates = ("tok_s", "vram_hit_rate")
        return {name: value if name in rates else value / self.decoded for name, value in totals.items()}

    def decode_at_hit_rate(self, wanted: float) -> Figures:
        """Search for the VRAM at which this share of the experts is found there."""
        low, high = 2 * GIB, ALL_IN_VRAM
        while True:
            vram = int(math.sqrt(low * high))
            figures = self.decode(vram)
            if abs(figures["vram_hit_rate"] - wanted) < 0.005 or high < 1.01 * low:
                return figures | {"vram_bytes": vram}
            low, high = (vram, high) if figures["vram_hit_rate"] < wanted else (low, vram)

    def case(self, name: str) -> Figures:
        if name == "decode_all_hits":
            return self.decode(ALL_IN_VRAM)
        if name == "decode_80_percent":
            return self.decode_at_hit_rate(0.8)
        if name == "decode_from_disk":
            figures = self.decode(vram=5 * GIB, mem=4 * GIB)
            return figures | {"disk_busy": figures["disk_s"] / figures["seconds"]}
        if name == "prefill_from_disk":
            return self.run([{"prefill": LONG_PROMPT}], mem=4 * GIB, context=LONG_PROMPT)
        # The caches are full, but know nothing of this text.
        return self.run([{"prefill": int(name.removeprefix("prefill_"))}])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of tokens")
    return int(text)


def case_name(text: str) -> str:
    if text in NAMED_CASES:
        return text
    if text.startswith("prefill_"):
        positive(text.removeprefix("prefill_"))
    else:
        raise argparse.ArgumentTypeError(f"there is no case '{text}'; use {', '.join(NAMED_CASES)} or prefill_N")
    return text


def print_table(results: dict[str, Figures]) -> None:
    print(f"{'case':<20}{'kernels':>9}{'host syncs':>12}{'VRAM hits':>11}{'modelled tokens/s':>19}")
    for name, figures in results.items():
        counts = f"{figures['kernels']:>9.0f}{figures['host_syncs']:>12.0f}"
        print(f"{name:<20}{counts}{figures['vram_hit_rate']:>11.0%}{figures['tok_s']:>19.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-model", description=__doc__)
    parser.add_argument("trace", type=Path, help="a routing trace of Qwen3-30B-A3B")
    parser.add_argument("--case", type=case_name, action="append", help=f"repeatable ({', '.join(DEFAULT_CASES)})")
    parser.add_argument("--decoded", type=positive, default=256, help="tokens that a decode case counts (256)")
    parser.add_argument("--self-test", type=Path, help="take the GPU's constants from this --self-test --json report")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not DRIVER.exists():
        sys.exit(f"gpu-model: {DRIVER} is missing; build it with ./bootstrap test")
    measured = measured_constants(args.self_test) if args.self_test else {}
    constants = ASSUMED | measured
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "hollow.gguf"
        write_hollow_model(model)
        machine = Machine(model, args.trace, constants, args.decoded)
        results = {name: machine.case(name) for name in args.case or DEFAULT_CASES}
    if args.json:
        about = {"modelled": True, "constants": constants, "measured_constants": sorted(measured)}
        print(json.dumps(about | results, indent=2))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
