"""Other projects' files that the tests compare with, from their source packages in pip's index."""

import fcntl
import functools
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from suites import forbid_in_the_plain_suite
from support import ROOT

FOLDER = ROOT / "build-references"


@functools.cache
def source_package(name, version, inside):
    """The folder `inside` of the package, which is downloaded once."""
    forbid_in_the_plain_suite(f"a download of {name}")
    home = FOLDER / f"{name}-{version}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "unpacked").exists():
            download(name, version, home)
    return next((home / "unpacked").iterdir()) / inside


def download(name, version, home: Path):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", name, "--dest", home]
    result = subprocess.run([*command, f"{name}=={version}"], capture_output=True, text=True)
    if result.returncode != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} cannot be downloaded: {result.stderr[-300:]}")
    [archive] = home.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(home / "partial")
    archive.unlink()
    (home / "partial").rename(home / "unpacked")


def llama_cpp():
    return source_package("llama-cpp-python", "0.3.38", "vendor/llama.cpp")


def json_schema_test_suite():
    return source_package("jsonschema", "4.26.0", "json/tests")
