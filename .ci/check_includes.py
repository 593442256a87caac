"""Checks that the given C files spell includes from the root, and only reach folders below their own."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each folder may include from itself and from those before it.
LAYERS = ["io", "kernels", "formats", "cache", "runtime", "bench", "tests"]
INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')


def find_problems(source: Path) -> Iterator[str]:
    folder = source.parts[0]
    if folder not in LAYERS:
        yield f"{source}: C files belong in one of {', '.join(LAYERS)}"
        return
    allowed = LAYERS[: LAYERS.index(folder) + 1]
    for number, line in enumerate(source.read_text().splitlines(), 1):
        match = INCLUDE.match(line)
        if not match:
            continue
        target = Path(match[1])
        if ".." in target.parts or target.parts[0] not in LAYERS:
            yield f'{source}:{number}: spell "{target}" from the root'
        elif target.parts[0] not in allowed:
            yield f'{source}:{number}: {folder}/ may not include "{target}", only from {", ".join(allowed)}'


def main() -> int:
    problems = [problem for name in sys.argv[1:] for problem in find_problems(Path(name))]
    print("\n".join(problems) or f"The includes of {len(sys.argv) - 1} files follow the folder order.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
