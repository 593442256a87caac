"""The manual's links, the sources' mentions of its pages, and the importer that its benchmark starts from."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, execute

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = [".ci", "bench", "cache", "formats", "io", "kernels", "packaging", "runtime", "tests"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Spells each heading as GitHub does."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in relative_links(page)]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not resolves(link, page.parent, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert set((ROOT / "docs").rglob("*.md")) - listed == set()


def test_every_page_that_a_source_names_exists():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    mentions = [
        (path, link.decode())
        for path in [ROOT / "bootstrap", *files]
        if path.suffix != ".pyc" and not path.is_relative_to(ROOT / "tests/data")
        for link in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_bytes())
    ]
    assert mentions
    assert [f"{path}: {link}" for path, link in mentions if not resolves(link, ROOT)] == []


def write_recording(path, first_expert=0, experts=8):
    """Writes two layers with top-2 routing. The first layer's best expert is another in each chunk of 512 tokens."""
    first_layer = [[first_expert + token // 512, 7] for token in range(1100)]
    second_layer = [[6, 5]] * 1100
    np.savez(path, experts=np.array([first_layer, second_layer], np.int16), meta=json.dumps({"num_experts": experts}))


def import_trace(folder, *arguments):
    command = [sys.executable, ROOT / "bench/scripts/import_trace.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_imported_chunks_take_turns_and_replay(tmp_path):
    write_recording(tmp_path / "a.npz")
    write_recording(tmp_path / "b.npz", first_expert=2)
    result = import_trace(tmp_path, "a.npz", "b.npz", "--chunks", "2", "--model", "tiny", "-o", "out.trace")
    assert result.returncode == 0, result.stderr
    header, _, body = (tmp_path / "out.trace").read_text().partition("\n")
    assert header == "# offload-trace 1 model=tiny layers=2 experts=8 top_k=2"
    assert body == "\n".join(f"d\t{best},7\t6,5\n" * 512 for best in (0, 2, 1, 3))

    replay = execute("offload-bench", "hits", tmp_path / "out.trace", "--slots", "100%", "--policy", "lru", "--json")
    (figures,) = json.loads(replay.stdout)
    # With room for all, each of the seven experts in use misses once.
    assert (figures["decoded_tokens"], figures["misses"]) == (2048, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good.npz --chunks 3 -o out.trace", "good.npz: its 1100 tokens do not fill 3 chunks"),
        ("good.npz wider.npz --chunks 1 -o out.trace", "wider.npz: its layers, experts or top-k differ"),
        ("narrow.npz --chunks 1 -o out.trace", "not between 0 and 3"),
        ("page.npz -o out.trace", "page.npz: cannot read its routing"),
        ("good.npz --chunks 1 -o good.npz", "good.npz: cannot write: File exists"),
    ],
)
def test_the_importer_names_what_is_wrong(tmp_path, arguments, message):
    write_recording(tmp_path / "good.npz")
    write_recording(tmp_path / "wider.npz", experts=16)
    write_recording(tmp_path / "narrow.npz", experts=4)
    (tmp_path / "page.npz").write_text("<html>")
    result = import_trace(tmp_path, *arguments.split())
    assert result.returncode == 1 and message in result.stderr
    assert not (tmp_path / "out.trace").exists()
