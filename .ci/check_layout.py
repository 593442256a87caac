"""Checks the layout of the given C files: what each folder may include, its size, and that type names are unique."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

# A file may include from its own entry and from those before it. The longest entry that matches a path counts.
# The files at the top of a folder tie its sub-folders together, so they may also include from any of those.
ORDER = """
    io/base io io/queue io/http
    kernels/types kernels kernels/cpu kernels/reference kernels/x86 kernels/arm kernels/simd kernels/cuda
    kernels/self_test
    formats formats/hub formats/gguf formats/safetensors formats/pack
    cache/policy cache/prefetch cache cache/vram
    runtime/offload.h runtime/api.h runtime/memory_watch.h
    runtime/text/tokenizer runtime/text/jinja runtime/text/dialect runtime/text/grammar runtime/text/schema
    runtime/text/reply runtime/text runtime/text/chat
    runtime/forward runtime/builder
    runtime/layers runtime/layers/attention runtime/layers/recurrent runtime/layers/sparse
    runtime/layers/hyper_connections runtime/layers/ngram
    runtime/moe runtime/models/common runtime/models
    runtime runtime/plan runtime/load runtime/self_test runtime/sampling runtime/packer
    runtime/programs/common runtime/programs/run runtime/programs/pack
    runtime/programs/serve/api runtime/programs/serve/prefix_cache runtime/programs/serve/scheduler
    runtime/programs/serve/http runtime/programs/serve
    bench bench/hits bench/gpu
    tests
""".split()  # noqa: SIM905
# What the programs may include from outside their own folders. offload-bench also measures the engine's parts.
PROGRAMS = {
    "runtime/programs": ["runtime/offload.h", "io/base"],
    "bench": ["runtime/offload.h", "runtime/programs/common", "io", "kernels", "cache", "formats/trace.h"],
}
# Each of these is one CPU level's version of the same types.
LEVELS = ["kernels/x86", "kernels/arm"]
MOST_FILES = 30
INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
TYPEDEF = re.compile(r"^(?:\} |typedef [^(\n]* )([A-Z]\w*);", re.MULTILINE)


def entry_of(path: Path) -> str | None:
    return max((entry for entry in ORDER if path.is_relative_to(entry)), key=len, default=None)


def include_problem(source: Path, target: Path) -> str | None:
    own, other = entry_of(source), entry_of(target)
    if ".." in target.parts or own is None or other is None:
        return f'spell "{target}" from the root, and keep C files in the folders that ORDER lists'
    for program, allowed in PROGRAMS.items():
        if source.is_relative_to(program) and not any(map(target.is_relative_to, [program, *allowed])):
            return f'a program may not include "{target}", only {", ".join(allowed)}'
    if ORDER.index(other) > ORDER.index(own) and not target.is_relative_to(source.parent):
        return f'{own} may not include "{target}", since {other} comes after it'
    return None


def find_problems(sources: list[Path]) -> Iterator[str]:
    definitions = defaultdict(set)
    for source in sources:
        text = source.read_text()
        for number, line in enumerate(text.splitlines(), 1):
            if (match := INCLUDE.match(line)) and (problem := include_problem(source, Path(match[1]))):
                yield f"{source}:{number}: {problem}"
        for name in TYPEDEF.findall(text):
            definitions[name].add("a CPU level" if str(source.parent) in LEVELS else str(source))
    for name, places in definitions.items():
        if len(places) > 1:
            yield f"the type {name} is defined more than once: {', '.join(sorted(places))}"
    for folder, count in Counter(source.parent for source in sources).items():
        if count > MOST_FILES:
            yield f"{folder} holds {count} source files, and the limit is {MOST_FILES}"


def main() -> int:
    problems = list(find_problems([Path(name) for name in sys.argv[1:]]))
    print("\n".join(problems) or f"The layout of {len(sys.argv) - 1} files is in order.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
