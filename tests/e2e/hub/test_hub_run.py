"""offload-run on the demo's generated model, fetched from the mock hub as a user's model would be."""

import json
import signal
import subprocess
import time

import pytest
from fault_support import last_line, limit_files, restricted
from mock_hub import REPOSITORY, MockHub
from support import BUILD, offload_run


@pytest.fixture
def hub(demo_model):
    mock = MockHub()
    mock.publish({"F32/alphabet-F32.gguf": demo_model.read_bytes()})
    yield mock
    mock.close()


def attempt(hub, home, *flags, **options):
    model = f"hf:{REPOSITORY}:f32"
    return offload_run("-m", model, "--raw", "-p", "abc", *flags, env=hub.environment(home), **options)


def run(hub, home, *flags):
    return attempt(hub, home, *flags).stdout.strip()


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


def test_a_disk_that_fills_during_a_download(hub, tmp_path):
    message = last_line(attempt(hub, tmp_path, preexec_fn=limit_files(100_000), expect=1))
    assert str(tmp_path / "hub") in message and "File too large" in message
    assert run(hub, tmp_path, "-n", 3, "--temp", 0) == "def"


def test_ctrl_c_during_a_stalled_download_keeps_what_came(hub, tmp_path):
    hub.fail("GET /files/", cut_after=100_000, hang=120)
    command = [BUILD / "offload-run", "-m", f"hf:{REPOSITORY}:f32", "--raw", "-p", "abc"]
    with subprocess.Popen(command, env=hub.environment(tmp_path), stdout=subprocess.PIPE) as process:
        while process.poll() is None and not any(part.stat().st_size for part in tmp_path.rglob("*.offload.incomplete")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b"" and process.returncode == -signal.SIGINT
    assert run(hub, tmp_path, "-n", 3, "--temp", 0) == "def"
    assert not hub.file_requests()[-1].headers["Range"].startswith("bytes=0-")


def test_a_read_only_cache_serves_what_it_has_and_takes_nothing_new(hub, tmp_path):
    def attempt_read_only(home, **options):
        subprocess.run(["chmod", "-R", "a-w", home], check=True)
        return attempt(hub, home, "-n", 3, "--temp", 0, under=restricted("ordinary"), **options)

    (tmp_path / "empty").mkdir()
    message = last_line(attempt_read_only(tmp_path / "empty", expect=1))
    assert str(tmp_path / "empty") in message and "Permission denied" in message
    run(hub, tmp_path / "full", "-n", 0)
    assert attempt_read_only(tmp_path / "full").stdout == "def\n"
