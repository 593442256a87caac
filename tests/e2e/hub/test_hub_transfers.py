"""Large files over several connections, and what the hub's limits and expiring credentials do to a download."""

import threading

import huggingface_hub
import pytest
from hub_client import ALWAYS, NEEDED, SPEC, contents, noise, ranges
from huggingface_hub.utils import parse_ratelimit_headers
from mock_hub import blob_id

MIB = 1 << 20
CONNECTIONS = 8
NAME = "m.gguf"
DATA = noise(1, CONNECTIONS * MIB)
EVERY_RANGE = {f"bytes={start}-{start + MIB - 1}" for start in range(0, len(DATA), MIB)}


@pytest.fixture
def large(hub):
    hub.publish({NAME: DATA})
    hub.max_answer_bytes = MIB


def interrupt_with_holes(hub, client):
    """Leaves a download in which the first range has 1000 bytes, and all the others are whole."""
    hub.fail(f"/files/0/{hub.main}/{NAME} bytes=0-", cut_after=1000, hang=60)
    assert "cancelled" in client.error("download", SPEC, len(DATA) - MIB + 1000)
    hub.requests.clear()


@pytest.mark.threaded
def test_eight_bounded_ranges_are_under_way_at_once(hub, client, large):
    # No range is answered until all of them have been asked for.
    together = threading.Barrier(CONNECTIONS, timeout=30)
    hub.fail("GET /files/", times=CONNECTIONS, action=together.wait)
    assert client.download().read_bytes() == DATA
    assert not together.broken
    assert sorted(ranges(hub, NAME)) == sorted(EVERY_RANGE)
    assert len({request.client_port for request in hub.file_requests()}) == CONNECTIONS


def test_the_ranges_of_a_huge_file_are_bounded_too(hub, client):
    hub.publish({NAME: b"x"})
    hub.listing_overrides[NAME] = {"size": 1 << 30}
    hub.fail("GET /files/", times=ALWAYS, status=400)
    assert "HTTP 400" in client.error()
    spans = [text.removeprefix("bytes=").split("-") for text in ranges(hub, NAME)]
    assert {int(last) + 1 - int(first) for first, last in spans} == {32 * MIB}


@pytest.mark.threaded
def test_the_next_run_fetches_only_the_holes(hub, client, large):
    interrupt_with_holes(hub, client)
    assert huggingface_hub.scan_cache_dir(client.cache).warnings == []
    assert client.download().read_bytes() == DATA
    assert ranges(hub, NAME) == [f"bytes=1000-{MIB - 1}"]
    assert [path.name for path in (client.folder / "blobs").iterdir()] == [blob_id(NAME, DATA)]


def test_huggingface_hub_is_not_misled_by_a_file_with_holes(hub, client, large, python_download):
    interrupt_with_holes(hub, client)
    assert not (client.folder / f"blobs/{blob_id(NAME, DATA)}.incomplete").exists()
    hub.max_answer_bytes = len(DATA)
    assert python_download(NAME).read_bytes() == DATA


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("ranges", None),
        ("offload", None),
        ("ranges", b"junk"),
        ("offload", DATA[: 3 * MIB + 5]),
        ("offload", DATA[::-1]),
    ],
    ids=["no record", "no content", "bad record", "short content", "wrong content"],
)
def test_a_damaged_partial_download_ends_as_the_right_file(hub, client, large, kind, content):
    interrupt_with_holes(hub, client)
    (path,) = client.folder.glob(f"blobs/*.{kind}.incomplete")
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert client.download().read_bytes() == DATA


def test_a_prefix_from_a_single_connection_is_taken_over(hub, client, large):
    (client.folder / "blobs").mkdir(parents=True)
    (client.folder / f"blobs/{blob_id(NAME, DATA)}.incomplete").write_bytes(DATA[: 6 * MIB + 7])
    assert client.download().read_bytes() == DATA
    assert sorted(ranges(hub, NAME)) == [f"bytes={6 * MIB + 7}-{7 * MIB - 1}", f"bytes={7 * MIB}-{8 * MIB - 1}"]


@pytest.mark.threaded
def test_a_server_that_ignores_ranges_is_read_over_one_connection(hub, client, large):
    interrupt_with_holes(hub, client)
    hub.fail("GET /files/", times=ALWAYS, ignore_range=True)
    assert client.download().read_bytes() == DATA
    assert "over one connection" in client.errors


def test_a_connection_that_a_busy_server_keeps_refusing_leaves_its_range_to_the_others(hub, client, large):
    file_path = f"/files/0/{hub.main}/{NAME}"
    last_refusal = threading.Event()
    hub.fail(f"{file_path} bytes=0-", times=8, status=503, headers={"Retry-After": 1})
    hub.fail(f"{file_path} bytes=0-", status=503, action=threading.Timer(1, last_refusal.set).start)
    hub.fail(f"{file_path} bytes={MIB}-", action=lambda: last_refusal.wait(60))
    assert client.download().read_bytes() == DATA


def test_an_expired_address_is_resolved_again(hub, client):
    def expire():
        hub.signature += 1

    hub.fail("GET /files/", action=expire)
    assert contents(client.download()) == NEEDED
    assert [request.path.split("/")[2] for request in hub.file_requests()] == ["0", "1", "1"]


def test_a_file_server_that_always_forbids_is_given_up(hub, client):
    hub.fail("GET /files/", status=403, times=ALWAYS)
    assert "the file server answered HTTP 403" in client.error()
    assert len(hub.file_requests()) == 3


@pytest.mark.parametrize(("quota", "limited"), [(1, "/tree/"), (4, "/resolve/")], ids=["listing", "files"])
def test_a_rate_limit_is_waited_out_with_no_request_in_between(hub, client, quota, limited):
    files = {f"m-0000{part}-of-00005.gguf": b"%d" % part for part in range(1, 6)}
    files = files if limited == "/resolve/" else {NAME: b"1"}
    hub.publish(files)
    hub.request_quota, hub.window_seconds = quota, 3
    assert contents(client.download().parent) == files
    assert len(hub.rate_limited) == 1 and limited in hub.rate_limited[0]
    (_, headers) = hub.count_request("/api/models/")
    assert parse_ratelimit_headers(headers).window_seconds == 3


@pytest.mark.parametrize(("remaining", "seconds"), [(0, 300), (7, 2)])
def test_a_whole_window_is_waited_for_only_if_the_quota_is_used_up(hub, client, remaining, seconds):
    hub.fail("/revision/", status=429, headers={"RateLimit": f'"api"; r={remaining}; t=299', "Retry-After": 2})
    with client.start("download", SPEC) as process:
        note = process.stderr.readline().decode()
        process.kill()
    assert f"retrying in {seconds} s" in note


def test_an_expired_token_does_not_keep_a_public_model_away(hub, client):
    assert contents(client.download(HF_TOKEN="hf_expired")) == NEEDED
    assert client.errors.count("refused the access token") == 1


def test_an_expired_token_is_tried_without_once_and_then_blamed(hub, client):
    hub.access = "private"
    assert "has not expired" in client.error("download", f"{SPEC}:Q8_0", HF_TOKEN="hf_expired")
    assert ["Authorization" in request.headers for request in hub.requests] == [True, False]
