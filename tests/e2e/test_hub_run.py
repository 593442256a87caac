"""offload-run on the demo's generated model, fetched from the mock hub as a user's model would be."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from mock_hub import REPOSITORY, MockHub

BUILD = Path(os.environ.get("OFFLOAD_BUILD", Path(__file__).parents[2] / "build"))


@pytest.fixture
def hub(tmp_path):
    subprocess.run([BUILD / "tests/tools/demo-model", tmp_path / "demo.gguf"], check=True)
    mock = MockHub()
    mock.publish({"F32/alphabet-F32.gguf": (tmp_path / "demo.gguf").read_bytes()})
    yield mock
    mock.close()


def run(hub, home, *flags):
    command = [BUILD / "offload-run", "-m", f"hf:{REPOSITORY}:f32", "--raw", "-p", "abc", *flags]
    result = subprocess.run(command, env=hub.environment(home), capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_a_model_is_downloaded_streamed_and_then_runs_without_the_hub(hub, tmp_path):
    flags = ["-n", "23", "--temp", "0", "--cache-slots", "12", "--stats-json", tmp_path / "stats.json"]
    assert run(hub, tmp_path, *flags) == "defghijklmnopqrstuvwxyz"
    assert json.loads((tmp_path / "stats.json").read_text())["decode_bytes_read"] > 0
    hub.close()
    assert run(hub, tmp_path, *flags) == "defghijklmnopqrstuvwxyz"


def test_tokenizing_and_planning_download_nothing(hub, tmp_path):
    assert run(hub, tmp_path, "--tokenize") == "97 98 99"
    run(hub, tmp_path, "--plan")
    assert all("Range" in request.headers for request in hub.file_requests())
    assert not (tmp_path / "hub").exists()
