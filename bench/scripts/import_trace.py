#!/usr/bin/env python3
"""Convert published routing of Qwen3-30B-A3B into an offload trace.

Shriniwas Ramesh Suram recorded the routing, and published it under the MIT licence as routing-lab/traces/*.npz in
https://github.com/Shriniwas410/cacheable-by-design (commit 03366ef). Each file holds `experts`, an array of
[layer, token, rank], and `meta`, a JSON object. The model read its text in separate chunks of 512 tokens, so each
chunk becomes one conversation. With several files, their chunks take turns.

    import_trace.py general.npz --chunks 3 -o qwen3-30b-prose.trace
    import_trace.py general.npz code.npz math.npz medical.npz --chunks 10 -o qwen3-30b-mixed.trace

Needs numpy.
"""

import argparse
import json
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CHUNK_TOKENS = 512


@dataclass
class Recording:
    header: str  # the first line of a trace of this model
    tokens: list[list[list[int]]]  # expert ids by token, layer and rank


def read_recording(path: Path, model: str) -> Recording:
    with np.load(path, allow_pickle=False) as archive:
        routes = archive["experts"]
        experts = int(json.loads(str(archive["meta"]))["num_experts"])
    if routes.ndim != 3 or routes.size == 0 or routes.dtype.kind not in "iu":
        raise ValueError("`experts` is not an array of integers by layer, token and rank")
    if routes.min() < 0 or routes.max() >= experts:
        raise ValueError(f"an expert's id is not between 0 and {experts - 1}")
    layers, _, top_k = routes.shape
    header = f"# offload-trace 1 model={model} layers={layers} experts={experts} top_k={top_k}\n"
    return Recording(header=header, tokens=routes.transpose(1, 0, 2).tolist())


def format_token(layers: list[list[int]]) -> str:
    """Marks the token as decoded, since a replay does not count prompt tokens."""
    cells = [",".join(map(str, experts)) for experts in layers]
    return "d\t" + "\t".join(cells) + "\n"


def format_trace(recordings: list[Recording], chunks: int) -> str:
    conversations = []
    for chunk in range(chunks):
        for recording in recordings:
            tokens = recording.tokens[chunk * CHUNK_TOKENS : (chunk + 1) * CHUNK_TOKENS]
            conversations.append("".join(map(format_token, tokens)))
    return recordings[0].header + "\n".join(conversations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path, help="the published .npz files")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the trace to write; it must not exist")
    parser.add_argument("--chunks", type=int, default=3, help=f"of {CHUNK_TOKENS} tokens, from each file (3)")
    parser.add_argument("--model", default="Qwen3-30B-A3B", help="the name in the trace's header (%(default)s)")
    args = parser.parse_args()
    if args.chunks < 1:
        parser.error("--chunks must be at least 1")
    if args.model.split() != [args.model]:
        parser.error("--model must be one word")

    recordings: list[Recording] = []
    for path in args.sources:
        try:
            recording = read_recording(path, args.model)
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            sys.exit(f"{path}: cannot read its routing: {error}")
        if len(recording.tokens) < args.chunks * CHUNK_TOKENS:
            sys.exit(f"{path}: its {len(recording.tokens)} tokens do not fill {args.chunks} chunks; lower --chunks")
        if recordings and recording.header != recordings[0].header:
            sys.exit(f"{path}: its layers, experts or top-k differ from those of {args.sources[0]}")
        recordings.append(recording)
    try:
        with args.output.open("x", encoding="utf-8") as output:
            output.write(format_trace(recordings, args.chunks))
    except OSError as error:
        sys.exit(f"{args.output}: cannot write: {error.strerror}")


if __name__ == "__main__":
    main()
