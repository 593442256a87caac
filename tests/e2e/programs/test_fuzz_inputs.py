"""The fuzz targets hold on their seeds and on what fuzzing has found."""

import os
import sys

import pytest
from support import BUILD, ROOT, execute

sys.path.insert(0, str(ROOT / "tests/fuzz"))
from seeds import TARGETS, Seeds  # noqa: E402


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    return Seeds(BUILD, tmp_path_factory.mktemp("seeds"), thorough=False)


@pytest.mark.parametrize("target", TARGETS)
def test_replay(tmp_path, seeds, target):
    for number, data in enumerate(seeds.of(target)):
        (tmp_path / f"seed-{number}").write_bytes(data)
    inputs = [*tmp_path.glob("seed-*"), *(ROOT / "tests/fuzz/found").glob(f"{target}-*")]
    environment = os.environ | {"OFFLOAD_FUZZ_MODEL": str(seeds.standing), "TMPDIR": str(tmp_path)}
    result = execute("tests/fuzz/fuzz-replay", target, *inputs, env=environment, timeout=120)
    assert len(result.stderr.splitlines()) == len(inputs) > 0
