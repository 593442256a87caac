"""What the manual has shown keeps working: tests/data/interface.txt only grows."""

import re
import subprocess

import interface
import pytest
from support import BUILD, unsanitized

pytestmark = unsanitized


@pytest.fixture(scope="module")
def present():
    return interface.present(BUILD)


def test_nothing_recorded_has_gone_or_changed(present):
    assert [line for line in interface.recorded() if line not in present] == []


def test_everything_that_the_manual_shows_is_recorded(present):
    recorded = set(interface.recorded())
    assert [line for line in interface.shown(present) if line not in recorded] == [], interface.__doc__


def test_the_library_exports_the_header_and_nothing_else():
    command = ["nm", "-D", "--defined-only", "--format=just-symbols", BUILD / "liboffload.so"]
    declared = re.findall(r"^OFFLOAD_API [\w\s*]*?(offload_\w+)\(", interface.HEADER.read_text(), re.MULTILINE)
    assert set(subprocess.check_output(command, text=True).split()) == set(declared)
    assert "[liboffload.so.0]" in subprocess.check_output(["readelf", "-d", BUILD / "liboffload.so"], text=True)
