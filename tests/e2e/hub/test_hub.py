"""The downloader and the remote folder, against a mock hub and against huggingface_hub's use of the cache."""

import hashlib
import os
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from hub_client import (
    ALWAYS,
    FIRST,
    GGUFS,
    INDEX,
    NEEDED,
    SAFETENSORS,
    SECOND,
    SPEC,
    SPLIT,
    Client,
    contents,
    index_of,
    noise,
    ranges,
)
from mock_hub import MockHub, blob_id

WHOLE = "bytes=0-299999"


@pytest.mark.parametrize("size", [0, 1, 55, 56, 63, 64, 65, 119, 120, 100_003])
def test_sha256_agrees_with_hashlib(client, tmp_path, size):
    (tmp_path / "data").write_bytes(noise(size, size))
    for step in (7, 200, 1 << 20):
        digests = client.run("sha256", tmp_path / "data", step).decode().split()
        assert digests == [hashlib.sha256(noise(size, size)).hexdigest()]


def test_fetches_only_what_is_needed_and_then_needs_no_network(hub, client):
    snapshot = client.download()
    assert snapshot == client.folder / "snapshots" / hub.main
    assert contents(snapshot) == NEEDED
    progress = [line for line in client.errors.splitlines() if line.startswith("progress")]
    total = sum(map(len, NEEDED.values()))
    assert (progress[0], progress[-1]) == (f"progress 0 {total}", f"progress {total} {total}")
    hub.requests.clear()
    assert client.download() == snapshot
    assert (hub.requests, client.errors) == ([], "")


def test_offline_mode_makes_no_request(hub, client):
    assert "HF_HUB_OFFLINE" in client.error(HF_HUB_OFFLINE="1")
    assert hub.requests == []


@pytest.mark.parametrize(
    "files", [NEEDED, {"config.json": b"{}", "model.safetensors": noise(7)}], ids=["shards", "one"]
)
@pytest.mark.parametrize(("broken", "status"), [("/api/models/", 403), ("/tree/", 500), ("/api/models/", 200)])
def test_safetensors_are_fetched_by_name_where_listing_fails(hub, client, files, broken, status):
    hub.publish(files)
    hub.fail(broken, times=ALWAYS, status=status)
    assert contents(client.download()) == files
    hub.requests.clear()
    client.download()
    assert hub.requests == []


@pytest.mark.parametrize("listing", [True, False])
def test_all_files_come_from_one_revision(hub, client, listing):
    pinned = hub.main
    hub.fail("/api/models/", times=0 if listing else ALWAYS, status=404)
    hub.fail(INDEX, action=lambda: hub.publish(SAFETENSORS | {SECOND: noise(9)}))
    assert contents(client.download()) == NEEDED
    assert hub.main != pinned
    assert (client.folder / "refs/main").read_text() == pinned


def test_a_quant_brings_every_part_and_nothing_else(hub, client):
    snapshot = client.folder / "snapshots" / hub.publish(GGUFS)
    assert client.download(f"{SPEC}:q8_0") == snapshot / min(SPLIT)
    assert contents(snapshot) == SPLIT
    assert client.download() == snapshot / "m-Q4_K_M.gguf"
    assert "name one of: Q8_0, Q4_K_M" in client.error("download", f"{SPEC}:Q4_K")


DRAFT_HEADS = {f"{kind}-m-Q8_0.gguf": b"head" for kind in ("mtp", "dflash", "eagle3", "heads/DSpark")}


def test_draft_heads_are_not_models_so_a_lone_model_needs_no_quant(hub, client):
    hub.publish(DRAFT_HEADS | {"m-MXFP4.gguf": noise(1)})
    assert client.error("download", f"{SPEC}:Q8_0").endswith("name one of: MXFP4")
    assert contents(client.download().parent) == {"m-MXFP4.gguf": noise(1)}


def test_each_listed_quant_selects_its_own_model(hub, client):
    alike = {"a-Q2_K.gguf": b"1", "b-Q2_K.gguf": b"22", "plain.gguf": b"333"}
    hub.publish(GGUFS | DRAFT_HEADS | alike)
    quants = dict(line.split() for line in client.run("quants", f"{SPEC}:ignored").decode().splitlines())
    assert list(quants) == [*alike, "Q8_0", "Q4_K_M"]
    assert list(quants.values()) == ["1", "2", "3", "600000", "5000000"]
    chosen = [client.run("choose", f"{SPEC}:{quant}").decode().strip() for quant in quants]
    assert chosen == [*alike, min(SPLIT), "m-Q4_K_M.gguf"]
    client.download(f"{SPEC}:Q8_0")
    assert client.run("quants", SPEC, HF_HUB_OFFLINE="1") == b"Q8_0 600000\n"


def test_a_gguf_named_in_full_needs_no_listing(hub, client):
    hub.publish(GGUFS)
    hub.fail("/api/models/", times=ALWAYS, status=501)
    assert "HTTP 501" in client.error("download", f"{SPEC}:Q8_0")
    assert contents(client.download(f"{SPEC}:{min(SPLIT)}").parents[1]) == SPLIT


def test_an_earlier_download_still_runs_after_the_branch_moves(hub, client):
    hub.publish(GGUFS)
    earlier = client.download(f"{SPEC}:Q8_0")
    hub.publish(GGUFS)
    assert hub.main in client.download().parts
    assert client.download(f"{SPEC}:Q8_0", HF_HUB_OFFLINE="1") == earlier


@pytest.mark.parametrize(("lost", "suffix"), [(SECOND, ""), (max(SPLIT), ":Q8_0")])
def test_a_missing_part_is_named_before_anything_is_fetched(hub, client, lost, suffix):
    hub.publish({name: data for name, data in (NEEDED | SPLIT).items() if name != lost})
    assert lost in client.error("download", SPEC + suffix)
    assert hub.file_requests() == []


def test_a_dropped_or_stalled_transfer_goes_on_where_it_stopped(hub, client):
    hub.fail("GET /files/", cut_after=100_000)
    hub.fail("GET /files/", cut_after=50_000, hang=60)
    assert contents(client.download(HF_HUB_DOWNLOAD_TIMEOUT="0.5")) == NEEDED
    assert ranges(hub, FIRST) == [WHOLE, "bytes=100000-299999", "bytes=150000-299999"]


@pytest.mark.parametrize("request_part", ["GET /files/", "/revision/"])
def test_a_stall_before_the_first_byte_is_retried(hub, client, request_part):
    hub.fail(request_part, delay=600)
    assert contents(client.download(HF_HUB_DOWNLOAD_TIMEOUT="0.5")) == NEEDED


def test_a_mirror_that_is_always_slow_to_begin_is_given_longer(hub, client):
    hub.publish({"m.gguf": noise(1)})
    hub.fail("GET /files/", delay=1.5, times=ALWAYS)
    assert client.download(HF_HUB_DOWNLOAD_TIMEOUT="0.5").read_bytes() == noise(1)


def test_a_busy_server_is_asked_again(hub, client):
    hub.fail("/revision/", status=502)
    hub.fail("GET /files/", status=429, headers={"Retry-After": 1})
    hub.fail("GET /files/", status=503)
    assert contents(client.download()) == NEEDED
    assert "retrying in 1 s" in client.errors


def test_a_cancelled_download_is_resumed_by_the_next_run(hub, client):
    hub.fail("GET /files/", delay=0.15, cut_after=100_000, hang=60)
    assert "cancelled" in client.error("download", SPEC, 100_000)
    (partial,) = (client.folder / "blobs").glob("*.offload.incomplete")
    kept = partial.stat().st_size
    assert "HF_HUB_OFFLINE" in client.error(HF_HUB_OFFLINE="1")
    assert contents(client.download()) == NEEDED
    assert ranges(hub, FIRST) == [WHOLE, f"bytes={kept}-299999"]


@pytest.mark.parametrize(
    ("partial", "ignore_range", "expected"),
    [
        (NEEDED[FIRST], False, []),
        (NEEDED[FIRST][:1000], False, ["bytes=1000-299999"]),
        (NEEDED[FIRST][:1000], True, ["bytes=1000-299999"] * 2),
        (b"x" * 1000, False, ["bytes=1000-299999", WHOLE]),
        (b"x" * 400_000, False, [WHOLE]),
    ],
    ids=["whole", "prefix", "range ignored", "damaged", "too long"],
)
def test_any_leftover_ends_as_the_right_file(hub, client, partial, ignore_range, expected):
    client.leave_partial(FIRST, partial)
    hub.fail("GET /files/", ignore_range=ignore_range, times=ALWAYS)
    assert contents(client.download()) == NEEDED
    assert list(client.folder.rglob("*.incomplete")) == []
    assert ranges(hub, FIRST) == expected


def test_a_wrong_checksum_or_size_is_refused_and_leaves_no_weights(hub, client):
    hub.fail("GET /files/", corrupt=True)
    assert f"{FIRST}: what arrived has the SHA-256" in client.error()
    hub.listing_overrides[FIRST] = {"size": 299_999}
    assert "300000 bytes, where the hub lists 299999" in client.error()
    assert list((client.folder / "blobs").glob(blob_id(FIRST, NEEDED[FIRST]) + "*")) == []


def test_a_file_that_was_truncated_in_the_cache_is_fetched_again(hub, client):
    os.truncate(client.download() / SECOND, 10)
    hub.requests.clear()
    assert contents(client.download()) == NEEDED
    assert len(hub.file_requests()) == 1


@pytest.mark.parametrize("name", ["config.json", INDEX, "chat_template.jinja"])
def test_a_small_file_that_arrives_damaged_is_fetched_again(hub, client, name):
    request = f"GET /api/resolve-cache/{hub.main}/{name}"
    hub.fail(request, corrupt=True, times=3)
    assert f"{name}: what arrived did not have the hub's checksum" in client.error()
    assert list(client.folder.glob(f"blobs/{blob_id(name, NEEDED[name])}*")) == []
    hub.fail(request, corrupt=True)
    assert contents(client.download()) == NEEDED and f"{name} arrived damaged" in client.errors


@pytest.mark.parametrize("step", [3, 100])
def test_a_small_file_is_checked_when_it_is_read_remotely(hub, client, step):
    hub.fail(f"GET /api/resolve-cache/{hub.main}/config.json", corrupt=True)
    assert client.run("read", SPEC, "config.json", 0, len(NEEDED["config.json"]), step) == NEEDED["config.json"]


@pytest.mark.parametrize("listing", [True, False])
def test_a_small_file_that_changed_in_the_cache_is_fetched_again_and_not_lost(hub, client, listing):
    if not listing:
        hub.fail("/api/models/", status=404, times=ALWAYS)
    changed = NEEDED["config.json"].replace(b"x", b"y")
    (client.download() / "config.json").write_bytes(changed)
    assert "config.json: the cached file differs" in client.error(HF_HUB_OFFLINE="1")
    hub.publish(SAFETENSORS | {FIRST: noise(9)})
    assert contents(client.download()) == NEEDED
    assert [path.read_bytes() for path in client.folder.glob("blobs/*.changed")] == [changed]


def test_free_space_is_checked_first(hub, client):
    hub.listing_overrides[SECOND] = {"size": 100 << 40}
    assert "needs 100.00 TiB" in client.error()
    assert contents(client.folder) == {}


def test_two_processes_fetch_each_file_once(hub, client):
    hub.fail("GET /files/", delay=0.5)
    for process in [client.start("download", SPEC) for _ in range(2)]:
        assert contents(Path(client.finish(process).decode().strip())) == NEEDED
    assert len(hub.file_requests()) == 2


@pytest.mark.parametrize(("access", "words"), [("gated", "accept its terms"), ("private", "if the model is private")])
def test_a_token_opens_a_closed_model_and_goes_only_to_the_hub(hub, client, tmp_path, access, words):
    hub.access = access
    message = client.error()
    assert SPEC in message and words in message and "set HF_TOKEN" in message
    (tmp_path / "token").write_text(f"{hub.token}\n")
    assert "token is valid" in client.error(HF_TOKEN="hf_other")
    assert "single word" in client.error(HF_TOKEN="two\nlines")
    assert contents(client.download()) == NEEDED
    assert ["Authorization" in request.headers for request in hub.file_requests()] == [False, False]


def test_a_missing_model_and_an_absent_hub_are_explained(hub, client):
    assert "hf:owner/typo: not found" in client.error("download", "hf:owner/typo")
    hub.publish({"config.json": b"{}", "pytorch_model.bin": b"x"})
    assert "no GGUF model, and no safetensors" in client.error()
    assert "HF_ENDPOINT" in client.error(HF_ENDPOINT="127.0.0.1")
    hub.close()
    assert f"cannot fetch from {hub.url}" in client.error()
    assert not client.cache.exists()


def test_names_from_the_server_stay_inside_the_cache(hub, client, tmp_path):
    hub.publish(NEEDED | {INDEX: index_of("../../../../out.safetensors"), "../../../../out.safetensors": b"x"})
    assert "outside the repository" in client.error()
    hub.publish({"../../../../out.gguf": b"x"})
    assert "no GGUF model" in client.error()
    hub.main = "../../../out"
    hub.commits[hub.main] = NEEDED
    hub.fail("HEAD", status=200, headers={"X-Repo-Commit": hub.main})
    assert "does not name the revision" in client.error()
    assert list(tmp_path.iterdir()) == []
    hub.publish(NEEDED)
    hub.listing_overrides["config.json"] = {"oid": "../../../out"}
    assert contents(client.download()) == NEEDED
    assert list(tmp_path.iterdir()) == [client.cache]


def test_redirects_must_end_at_a_web_address(hub, client, tmp_path):
    hub.fail(FIRST, status=302, headers={"Location": f"file://{tmp_path}/secret"})
    assert "not a usable web address" in client.error()
    hub.fail(FIRST, times=ALWAYS, status=302, headers={"Location": f"/{FIRST}"})
    assert "in a circle" in client.error()


def test_the_proxy_variables_are_honoured(hub, client):
    client.download(http_proxy=hub.url)
    assert all(request.path.startswith("http://127.0.0.1:") for request in hub.requests)


def test_the_certificate_variables_are_honoured(tmp_path):
    trusted = tmp_path / "trusted"
    trusted.mkdir()
    pem = trusted / "hub.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem]
    names = ["-subj", "/CN=mock", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", pem], check=True, capture_output=True)
    subprocess.run(["openssl", "rehash", trusted], check=True)
    hub = MockHub(pem)
    try:
        hub.publish(SPLIT)
        client = Client(hub, tmp_path)
        assert "CURL_CA_BUNDLE" in client.error()
        settings = {"CURL_CA_BUNDLE": pem, "REQUESTS_CA_BUNDLE": pem, "SSL_CERT_FILE": pem, "SSL_CERT_DIR": trusted}
        for name, value in settings.items():
            assert client.run("choose", SPEC, **{name: value}).decode().strip() == min(SPLIT)
    finally:
        hub.close()


def test_huggingface_hub_reads_what_was_downloaded(hub, client, python_download):
    hub.publish(NEEDED | SPLIT)
    snapshot = client.download()
    client.download(f"{SPEC}:Q8_0")
    for name in NEEDED | SPLIT:
        assert python_download(name, local_files_only=True) == python_download(name) == snapshot / name
    assert len(hub.file_requests(FIRST)) == 1
    report = huggingface_hub.scan_cache_dir(client.cache)
    assert report.warnings == []
    assert [list(repository.refs) for repository in report.repos] == [["main"]]


def test_blobs_from_huggingface_hub_are_reused_across_revisions(hub, client, python_download):
    python_download(FIRST)
    hub.publish(SAFETENSORS)
    assert contents(client.download()) == NEEDED
    assert len(hub.file_requests(FIRST)) == 1


def test_weights_from_huggingface_hub_run_offline_and_are_completed_online(hub, client, python_download):
    weights = {name: NEEDED[name] for name in ("config.json", INDEX, FIRST, SECOND)}
    (snapshot,) = {python_download(name).parent for name in weights}
    hub.publish(SAFETENSORS | {FIRST: noise(9)})
    assert contents(client.download(HF_HUB_OFFLINE="1")) == weights
    hub.fail("/", times=2, status=503)
    assert contents(client.download()) == weights
    assert "using the cached files" in client.errors
    assert client.download() == snapshot
    assert contents(snapshot) == NEEDED


def test_a_remote_folder_reads_ranges_over_kept_connections_and_writes_nothing(hub, client):
    hub.publish(GGUFS)
    name = "m-Q4_K_M.gguf"
    assert client.run("choose", SPEC).decode().strip() == name
    hub.requests.clear()
    assert client.run("read", SPEC, name, 10, 400_000, 13) == GGUFS[name][10:400_010]
    assert ranges(hub, name) == ["bytes=10-65545", "bytes=65546-196617", "bytes=196618-458761"]
    assert len({request.client_port for request in hub.requests}) == 2
    assert sum("/resolve/" in request.path for request in hub.requests) == 1
    assert client.run("read", SPEC, name, 0, 5_000_000, 3_000_000) == GGUFS[name]
    assert "no such file" in client.error("read", SPEC, "absent.json", 0, 1, 1)
    assert not client.cache.exists()


@pytest.mark.threaded
def test_threads_share_a_remote_file_through_drops_and_expired_addresses(hub, client):
    hub.fail("GET /files/", cut_after=1000)
    hub.fail("GET /files/")
    hub.fail("GET /files/", status=403)
    assert client.run("read", SPEC, FIRST, 5, 299_995, 9000, 4) == NEEDED[FIRST][5:]


def test_a_remote_folder_refuses_a_server_that_gets_ranges_wrong(hub, client):
    hub.fail("GET /files/", ignore_range=True)
    assert f"{FIRST}: the server ignores Range" in client.error("read", SPEC, FIRST, 0, 8, 8)
    hub.fail("GET /files/", status=206, headers={"Content-Range": "bytes 0-6/300000"})
    assert "another range" in client.error("read", SPEC, FIRST, 100, 7, 7)


def test_a_remote_folder_prefers_cached_files(hub, client, python_download):
    python_download(FIRST)
    hub.requests.clear()
    assert client.run("read", SPEC, FIRST, 8, 100, 100) == NEEDED[FIRST][8:108]
    assert hub.file_requests() == []
    client.download()
    hub.close()
    assert client.run("read", SPEC, SECOND, 8, 100, 100) == NEEDED[SECOND][8:108]
