#!/usr/bin/env python3
"""Time decoding with drafting on and off, in turns, and print the ratio of the speeds with its standard error.

drafting.py replay.gguf copy -- --mem 4G
drafting.py replay.gguf prose -- --preload --draft-head mtp-85.gguf
drafting.py hf:ibm-granite/granite-3.1-1b-a400m-instruct edit --tokens 1024 -- --cache-slots 192
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import BENCH, script
from paired import ratio_error

EDITED_FILE = "".join((BENCH / "with_ram.py").read_text().splitlines(keepends=True)[:60])
EDIT = (
    f"```python\n{EDITED_FILE}```\n\nRename `STEP` to `CHUNK` in this file. Reply with the whole file and nothing else."
)
# The replay model goes on counting from the prompt's last token, so a prompt that starts again makes it copy.
PROMPTS = {
    "prose": ["--raw", "-p", script(0, 512)],
    "copy": ["--raw", "-p", script(0, 512) + script(0, 3)],
    "edit": ["-p", EDIT],
}


def run(args: argparse.Namespace, flags: list[str], draft: str) -> tuple[str, dict[str, float]]:
    with tempfile.NamedTemporaryFile("r") as stats:
        command = [args.build / "offload-run", "-m", args.model, *PROMPTS[args.text], "--temp", "0"]
        command += ["-n", str(args.tokens), "-c", "2048", "--no-profile", "--stats-json", stats.name]
        result = subprocess.run([*command, *flags, "--draft", draft], capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(result.stderr)
        return result.stdout, json.load(stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", choices=PROMPTS, help="prose and copy are for the replay model, edit for a trained one")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--build", type=Path, default=BENCH.parents[1] / "build")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    speeds: dict[str, list[float]] = {"off": [], "auto": []}
    texts = set()
    for round_number in range(args.rounds):
        # The order alternates, since a read may be faster just after another process has made it.
        order = ("off", "auto") if round_number % 2 == 0 else ("auto", "off")
        for draft in order:
            text, figures = run(args, flags, draft)
            texts.add(text)
            speeds[draft].append(figures["decode_tok_s"])
            accepted = f"{figures['accepted_tokens']} of {figures['drafted_tokens']} drafted tokens accepted"
            print(f"--draft {draft}: {speeds[draft][-1]:.1f} tokens a second, {accepted}", flush=True)
    if len(texts) > 1:
        sys.exit("the replies differ")
    gain = sum(speeds["auto"]) / sum(speeds["off"])
    error = f" ± {ratio_error(speeds['auto'], speeds['off']):.2f}" if args.rounds > 1 else ""
    print(f"drafting gives {gain:.2f}{error} times the speed")


if __name__ == "__main__":
    main()
