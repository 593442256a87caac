"""offload-run on the demo's generated model, fetched from the mock hub as a user's model would be."""

import json
import signal
import subprocess
import time

import pytest
from fault_support import last_line, limit_files, restricted
from mock_hub import REPOSITORY, MockHub
from support import BUILD, offload_run

NAME = "F32/alphabet-F32.gguf"


@pytest.fixture
def hub(demo_model):
    mock = MockHub()
    mock.publish({NAME: demo_model.read_bytes()})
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


def test_an_impossible_budget_is_refused_before_the_download(hub, tmp_path):
    assert "--mem" in last_line(attempt(hub, tmp_path, "--mem", "1M", expect=1))
    assert not (tmp_path / "hub").exists()


def test_an_unsupported_model_is_refused_from_its_headers(hub, tmp_path):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [1 << 20], "data_offsets": [0, 4 << 20]}}).encode()
    weights = len(header).to_bytes(8, "little") + header + bytes(4 << 20)
    hub.publish({"config.json": b'{"model_type": "unheard_of"}', "model.safetensors": weights})
    result = offload_run("-m", f"hf:{REPOSITORY}", "-p", "abc", env=hub.environment(tmp_path), expect=1)
    assert "unheard_of" in last_line(result)
    assert [request.headers["Range"] for request in hub.file_requests()] == ["bytes=0-65535"]
    assert not (tmp_path / "hub").exists()


def test_a_server_that_ignores_ranges_still_gives_the_model(hub, tmp_path):
    hub.fail("GET /files/", ignore_range=True, times=1000)
    result = attempt(hub, tmp_path, "-n", 3, "--temp", 0)
    assert result.stdout == "def\n" and "checked only after its download" in result.stderr


def test_ctrl_c_ends_the_wait_for_a_rate_limit_before_the_download(hub, tmp_path):
    hub.request_quota = 0
    command = [BUILD / "offload-run", "-m", f"hf:{REPOSITORY}", "--raw", "-p", "abc"]
    with subprocess.Popen(command, env=hub.environment(tmp_path), stderr=subprocess.PIPE, text=True) as process:
        assert any("retrying in" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == -signal.SIGINT


def test_the_address_of_a_file_is_a_model(hub, tmp_path):
    address = f"{hub.url}/{REPOSITORY}/blob/main/{NAME}?download=true"
    result = offload_run("-m", address, "--raw", "-p", "abc", "-n", 3, "--temp", 0, env=hub.environment(tmp_path))
    assert result.stdout == "def\n"


@pytest.mark.parametrize(
    ("name", "suggested"), [("owner/model", True), ("owner/model:Q8_0", True), ("models/a.gguf", False), ("a", False)]
)
def test_a_bare_repository_name_suggests_the_prefix(hub, tmp_path, name, suggested):
    message = last_line(offload_run("-m", name, "-p", "abc", env=hub.environment(tmp_path), cwd=tmp_path, expect=1))
    assert message.endswith(f"write hf:{name}") == suggested
    assert hub.requests == []


def test_a_disk_that_fills_during_a_download(hub, tmp_path):
    message = last_line(attempt(hub, tmp_path, preexec_fn=limit_files(100_000), expect=1))
    assert str(tmp_path / "hub") in message and "File too large" in message
    assert run(hub, tmp_path, "-n", 3, "--temp", 0) == "def"


def has_begun(home):
    return any(part.read_bytes()[:4] == b"GGUF" for part in home.rglob("*.offload.incomplete"))


def test_ctrl_c_during_a_stalled_download_keeps_what_came(hub, tmp_path):
    # The first megabyte is read twice: for the header, and then as a part of the download.
    first_range = f"GET /files/0/{hub.main}/{NAME} bytes=0-1048575"
    hub.fail(first_range)
    hub.fail(first_range, cut_after=100_000, hang=120)
    command = [BUILD / "offload-run", "-m", f"hf:{REPOSITORY}:f32", "--raw", "-p", "abc"]
    with subprocess.Popen(command, env=hub.environment(tmp_path), stdout=subprocess.PIPE) as process:
        while process.poll() is None and not has_begun(tmp_path):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b"" and process.returncode == -signal.SIGINT
    hub.requests.clear()
    assert run(hub, tmp_path, "-n", 3, "--temp", 0) == "def"
    ranges = [request.headers["Range"] for request in hub.file_requests()]
    assert any(text.endswith("-1048575") and not text.startswith("bytes=0-") for text in ranges)


def test_a_read_only_cache_serves_what_it_has_and_takes_nothing_new(hub, tmp_path):
    def attempt_read_only(home, **options):
        subprocess.run(["chmod", "-R", "a-w", home], check=True)
        return attempt(hub, home, "-n", 3, "--temp", 0, under=restricted("ordinary"), **options)

    (tmp_path / "empty").mkdir()
    message = last_line(attempt_read_only(tmp_path / "empty", expect=1))
    assert str(tmp_path / "empty") in message and "Permission denied" in message
    run(hub, tmp_path / "full", "-n", 0)
    assert attempt_read_only(tmp_path / "full").stdout == "def\n"
