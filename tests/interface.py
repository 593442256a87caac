"""Lists what users' programs and scripts may rely on: the declarations and flags that the user manual shows.

After documenting more of them, record the additions:  interface.py build >> tests/data/interface.txt
It prints only what that file lacks. No line that a release has had may be removed from the file.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADER = ROOT / "runtime/offload.h"
RECORD = ROOT / "tests/data/interface.txt"
PROGRAMS = ["offload-run", "offload-serve", "offload-pack", "offload-bench"]


def without_names(parameters: str) -> str:
    return re.sub(r"(?<=[ *])\w+(?=, |$)", "", parameters).replace(" ,", ",").strip()


def functions(header: str) -> Iterator[str]:
    for start, parameters in re.findall(r"(?:OFFLOAD_API|typedef) ([\w *]+)\(([^;]*)\);", header):
        yield f"function {start}({without_names(parameters)})"


def layout(header: str) -> list[str]:
    """Constants' values and members' places, as a compiler sees them. They are alike on all 64-bit targets."""
    statements = [
        f'printf("constant {name} %d\\n", {name});'
        for body in re.findall(r"enum \{(.*?)\}", header)
        for name in re.findall(r"OFFLOAD_\w+", body)
    ]
    for body, struct in re.findall(r"typedef struct \{(.*?)\} (\w+);", header):
        for member in re.findall(r"(\w+)(?:\[.*?\])?[,;]", re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", body)):
            place = f"offsetof({struct}, {member}), sizeof((({struct} *)0)->{member})"
            statements.append(f'printf("member {struct}.{member} at %zu, %zu bytes\\n", {place});')
    source = f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {"".join(statements)} }}'
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", "-xc", "-", "-o", f"{folder}/layout"], input=source, text=True, check=True)
        return subprocess.check_output([f"{folder}/layout"], text=True).splitlines()


def flags(build: Path, program: str, *command: str) -> Iterator[str]:
    text = subprocess.check_output([build / program, *command, "--help"], text=True)
    for names, value in re.findall(r"^  ((?:-[\w-]+, )*-[\w-]+)(?: (\S+))?", text, re.MULTILINE):
        for name in names.split(", "):
            line = " ".join(["flag", program, *command, name])
            yield line
            if re.fullmatch(r"[\w.]+(\|[\w.]+)+", value):
                yield from (f"{line} {choice}" for choice in value.split("|"))
    for name in re.findall(r"^  ([a-z]+) ", text.partition("Commands:\n")[2].partition("\n\n")[0], re.MULTILINE):
        yield from flags(build, program, name)


def present(build: Path) -> list[str]:
    header = " ".join(re.sub(r"/\*.*?\*/|^#[^\n]*", "", HEADER.read_text(), flags=re.DOTALL | re.MULTILINE).split())
    return [*functions(header), *layout(header), *(line for program in PROGRAMS for line in flags(build, program))]


def user_manual() -> str:
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    return "\n".join(page.read_text() for page in pages if page.parent.name != "internals")


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[\w-]+", text)) | set(re.findall(r"\w+", text))


def is_shown(line: str, manual: str, words: set[str]) -> bool:
    """Whether the manual names what a line of the record describes. `words` are those of the manual."""
    kind, name, *rest = line.split()
    if kind == "function":
        return re.findall(r"(\w+)\(", line)[0] in words
    if kind != "flag":
        return words.issuperset(name.split("."))
    flag = next(word for word in rest if word.startswith("-"))
    if name != "offload-bench" or flag == rest[0]:
        return flag in words
    # A command's flag counts only where it is shown with that command, since most are for tuning the engine.
    uses = re.findall(rf"(?:offload-bench |`){rest[0]} ([^`\n]*)", manual.replace("\\\n", " "))
    return flag in words_of(" ".join(uses))


def shown(lines: list[str]) -> list[str]:
    manual = user_manual()
    words = words_of(manual)
    return [line for line in lines if is_shown(line, manual, words)]


def recorded() -> list[str]:
    return RECORD.read_text().splitlines()


if __name__ == "__main__":
    known = set(recorded())
    sys.stdout.writelines([f"{line}\n" for line in shown(present(Path(sys.argv[1]))) if line not in known])
