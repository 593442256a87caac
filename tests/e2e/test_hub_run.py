"""offload-run on the demo's generated model, fetched from the mock hub as a user's model would be."""

import json

import pytest
from mock_hub import REPOSITORY, MockHub
from support import offload_run


@pytest.fixture
def hub(demo_model):
    mock = MockHub()
    mock.publish({"F32/alphabet-F32.gguf": demo_model.read_bytes()})
    yield mock
    mock.close()


def run(hub, home, *flags):
    result = offload_run("-m", f"hf:{REPOSITORY}:f32", "--raw", "-p", "abc", *flags, env=hub.environment(home))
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
