#!/usr/bin/env python3
"""Measure the hit-rate curves that --plan uses, and fit its estimates for models that have no curve.

Each trace is replayed by `offload-bench hits`. Two linear models of the hit rate's log-odds are then fitted by least
squares: one from a model's shape alone, and one that also knows how often each expert is used, as a usage profile
does. The table gives each trace's error under a fit that saw no trace of that model.

    fit_hit_rates.py traces/*.trace.zst --write runtime/plan/hit_curves.c
"""

import argparse
import json
import math
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zstandard

BENCH = Path(__file__).resolve().parents[2] / "build/offload-bench"
PERCENTS = [1, 2, 5, 10, 15, 25, 35, 50, 75]
# With more than half of the experts cached, most misses of a short trace only fill the empty cache.
FITTED_PERCENTS = [2, 5, 10, 15, 25, 35, 50]
# A trace's header does not say this.
MODELS_WITH_SHARED_EXPERTS = {"DeepSeek-V2-Lite", "Kimi-Linear-48B-A3B", "Qwen1.5-MoE-A2.7B"}


@dataclass
class Trace:
    name: str
    model: str
    layers: int
    experts: int
    top_k: int
    tokens: int
    hit_rates: dict[int, float]  # by the percentage of experts cached
    popular_shares: dict[int, float]  # the share of uses that go to that percentage of most used experts


Features = Callable[[Trace, int], list[float]]


def measure(path: Path, bench: Path) -> Trace:
    sizes = ",".join(f"{percent}%" for percent in PERCENTS)
    command = [str(bench), "hits", str(path), "--policy", "lfu", "--slots", sizes, "--json"]
    rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    uses: Counter[tuple[int, str]] = Counter()
    with zstandard.open(path, "rt") if path.suffix == ".zst" else path.open() as lines:
        header = dict(word.split("=") for word in next(lines).split() if "=" in word)
        for line in lines:
            for layer, chosen in enumerate(line.split()[1:]):
                uses.update((layer, expert) for expert in chosen.split(","))
    counts = sorted(uses.values(), reverse=True)
    return Trace(
        name=path.name.split(".trace")[0],
        model=header["model"],
        layers=int(header["layers"]),
        experts=int(header["experts"]),
        top_k=int(header["top_k"]),
        tokens=rows[0]["decoded_tokens"],
        hit_rates={percent: row["hit_rate"] for percent, row in zip(PERCENTS, rows, strict=True)},
        popular_shares={
            percent: sum(counts[: row["slots"]]) / sum(counts) for percent, row in zip(PERCENTS, rows, strict=True)
        },
    )


def log_odds(probability: float) -> float:
    probability = min(max(probability, 0.001), 0.999)
    return math.log(probability / (1 - probability))


def shape_features(trace: Trace, percent: int) -> list[float]:
    """These and profile_features must match `estimate` in runtime/plan/hit_rate.c."""
    shared = trace.model in MODELS_WITH_SHARED_EXPERTS
    return [1, log_odds(percent / 100), math.log(trace.experts / trace.top_k), float(shared)]


def profile_features(trace: Trace, percent: int) -> list[float]:
    return [*shape_features(trace, percent), log_odds(trace.popular_shares[percent])]


def fit(traces: list[Trace], features: Features) -> list[float]:
    inputs = [features(trace, percent) for trace in traces for percent in FITTED_PERCENTS]
    outputs = [log_odds(trace.hit_rates[percent]) for trace in traces for percent in FITTED_PERCENTS]
    return list(np.linalg.lstsq(np.array(inputs), np.array(outputs), rcond=None)[0])


def held_out_errors(trace: Trace, traces: list[Trace], features: Features) -> tuple[list[float], list[float]]:
    """Returns the estimate less the truth at each fitted size, in percentage points and in log-odds."""
    weights = fit([other for other in traces if other.model != trace.model], features)
    estimates = np.array([features(trace, percent) for percent in FITTED_PERCENTS]) @ weights
    if features is profile_features:  # --plan expects no less than the most used experts alone would give
        estimates = np.maximum(estimates, [log_odds(trace.popular_shares[percent]) for percent in FITTED_PERCENTS])
    truths = [trace.hit_rates[percent] for percent in FITTED_PERCENTS]
    points = 100 * (1 / (1 + np.exp(-estimates)) - truths)
    return list(points), list(estimates - [log_odds(truth) for truth in truths])


def margin(traces: list[Trace], features: Features) -> float:
    """Returns the error in log-odds that nine in ten of the held-out estimates stay within."""
    errors = [held_out_errors(trace, traces, features)[1] for trace in traces]
    return float(np.quantile(np.abs(errors), 0.9))


def print_errors(traces: list[Trace]) -> None:
    print("| Trace | From the shape: mean | worst | With a profile: mean | worst |\n|---|---|---|---|---|")
    for trace in traces:
        cells = []
        for features in (shape_features, profile_features):
            points = held_out_errors(trace, traces, features)[0]
            cells += [f"{np.abs(points).mean():.1f}", f"{max(points, key=abs):+.1f}"]
        print(f"| `{trace.name}` | {' | '.join(cells)} |")


def c_curve(trace: Trace) -> str:
    rates = dict(trace.hit_rates)
    # Each further slot gains less than the last, so a point below the line from 50% to 100% is the cold start's doing.
    rates[75] = max(rates[75], (rates[50] + 1) / 2)
    shape = f"{{.layers = {trace.layers}, .experts = {trace.experts}, .top_k = {trace.top_k}}}"
    numbers = ", ".join(f"{rate:.3f}" for rate in rates.values())
    return f'    {{.model = "{trace.model}",\n     .shape = {shape},\n     .hit_rates = {{{numbers}}}}},\n'


def c_fit(name: str, traces: list[Trace], features: Features) -> str:
    members = ["constant", "share", "sparsity", "shared_experts", "popularity"]
    lines = [f"    .{member} = {weight:.3f},\n" for member, weight in zip(members, fit(traces, features), strict=False)]
    return f"const HitRateFit {name} = {{\n{''.join(lines)}    .margin = {margin(traces, features):.3f},\n}};\n"


def c_source(traces: list[Trace]) -> str:
    longest = {trace.model: trace for trace in sorted(traces, key=lambda trace: trace.tokens)}
    shares = ", ".join(f"{percent / 100:.2f}" for percent in PERCENTS)
    return (
        "/* bench/scripts/fit_hit_rates.py writes this file from recorded traces. Run it again to change it. */\n"
        '#include "runtime/plan/hit_curves.h"\n\n'
        f"const double CURVE_SHARES[CURVE_POINTS] = {{{shares}}};\n\n"
        "const MeasuredCurve MEASURED_CURVES[] = {\n"
        + "".join(c_curve(longest[model]) for model in sorted(longest))
        + "    {0},\n};\n\n"
        + c_fit("SHAPE_FIT", traces, shape_features)
        + "\n"
        + c_fit("PROFILE_FIT", traces, profile_features)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path, nargs="+", help="of version 1, plain or compressed")
    parser.add_argument("--bench", type=Path, default=BENCH, help="the offload-bench to run")
    parser.add_argument("--write", type=Path, metavar="FILE", help="the C file for the curves and the fits")
    arguments = parser.parse_args()
    traces = [measure(path, arguments.bench) for path in arguments.traces]
    print_errors(traces)
    if arguments.write:
        arguments.write.write_text(c_source(traces))


if __name__ == "__main__":
    main()
