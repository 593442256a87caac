"""The plain suite refuses a test that would not run in a bare clone."""

import os
import subprocess
import sys

from support import ROOT

TESTS = """
import subprocess
import pytest
from suites import SHARED, skip_on_this_machine

def test_passes(): pass
def test_lacks_hardware(): skip_on_this_machine("no GPU")
def test_skips(): pytest.skip("no reason")
def test_imports(): import torch
def test_reads(): open(SHARED / "file")
def test_runs(): subprocess.run(["true", SHARED / "file"])
@pytest.mark.reference
def test_reference(): pass
"""


def outcomes(folder, suite):
    (folder / "test_sample.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-v", "-c", ROOT / "pyproject.toml", "--rootdir", folder, folder]
    environment = os.environ | {"OFFLOAD_SUITE": suite}
    lines = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True).stdout.splitlines()
    return dict(line.split("::")[1].split()[:2] for line in lines if line.startswith("test_sample.py::"))


def test_each_test_runs_in_one_suite_and_a_plain_one_needs_nothing(tmp_path):
    refused = dict.fromkeys(["test_skips", "test_imports", "test_reads", "test_runs"], "FAILED")
    assert outcomes(tmp_path, "plain") == {"test_passes": "PASSED", "test_lacks_hardware": "SKIPPED"} | refused
    assert outcomes(tmp_path, "references") == {"test_reference": "PASSED"}
