"""--cache-list and --cache-remove: only the named download goes, and huggingface_hub still reads the rest."""

import fcntl
import os
import shutil

import huggingface_hub
import pytest
from fault_support import last_line
from hub_client import FIRST, GGUFS, NEEDED, SPEC, SPLIT, contents, noise
from mock_hub import blob_id
from support import offload_run

SMALL = {"m-Q4_K_M.gguf": noise(5, 2048)}


def listed(client):
    lines = offload_run("--cache-list", env=client.environment).stdout.splitlines()
    return {name: size.strip() for size, name in (line.rsplit("  ", 1) for line in lines)}


def remove(client, name, **options):
    return offload_run("--cache-remove", name, env=client.environment, **options)


def blobs(client):
    return {path.name for path in (client.folder / "blobs").iterdir()}


def ids(files):
    return {blob_id(name, data) for name, data in files.items()}


@pytest.fixture
def snapshot(hub, client):
    """Downloads three models of one repository."""
    hub.publish(NEEDED | SPLIT | SMALL)
    client.download(f"{SPEC}:Q8_0")
    client.download(f"{SPEC}:Q4_K_M")
    return client.download()


def test_an_absent_cache_lists_nothing_and_removes_nothing(client):
    assert listed(client) == {}
    assert "nothing of owner/model" in last_line(remove(client, SPEC, expect=1))
    assert not client.cache.exists()


def test_each_download_is_listed_once_across_revisions(hub, client, snapshot, python_download):
    hub.publish(GGUFS | SMALL)
    python_download("m-Q4_K_M.gguf")
    python_download("mmproj-Q8_0.gguf")
    assert listed(client) == {
        SPEC: f"{sum(map(len, NEEDED.values())) / 1024:.1f} KiB",
        f"{SPEC}:Q8_0": "585.9 KiB",
        f"{SPEC}:Q4_K_M": "2.0 KiB",
        f"{SPEC}:mmproj-Q8_0.gguf": "293.0 KiB",
    }
    assert "freed 2.0 KiB" in remove(client, f"{SPEC}:q4_k_m").stdout
    assert list(client.folder.rglob("m-Q4_K_M.gguf")) == []


@pytest.mark.parametrize(
    ("suffix", "kept"), [("", SPLIT | SMALL), (":Q8_0", NEEDED | SMALL), (":Q4_K_M", NEEDED | SPLIT)]
)
def test_only_the_named_download_goes(client, snapshot, suffix, kept):
    # The parts of SPLIT have the same bytes as the shards of NEEDED, so they share their blobs.
    assert ids(SPLIT) < ids(NEEDED)
    remove(client, SPEC + suffix)
    assert contents(snapshot) == kept
    assert blobs(client) == ids(kept)
    assert huggingface_hub.scan_cache_dir(client.cache).warnings == []
    client.download(SPEC + suffix)
    assert contents(snapshot) == NEEDED | SPLIT | SMALL


@pytest.mark.parametrize("name", [SPEC, f"{SPEC}:Q4", f"{SPEC}:..", f"{SPEC}:*", "hf:owner/..", "owner/model", ""])
def test_a_name_that_is_not_exactly_one_download_removes_nothing(client, snapshot, name):
    remove(client, SPEC)
    before = contents(client.cache)
    remove(client, name, expect=1)
    assert contents(client.cache) == before


def test_the_last_download_takes_its_folder_and_leaves_the_neighbours(hub, client, python_download):
    hub.publish(SMALL)
    client.download()
    python_download("m-Q4_K_M.gguf")
    neighbour = shutil.copytree(client.folder, client.cache / "models--owner--model-2", symlinks=True)
    before = contents(neighbour)
    remove(client, SPEC)
    assert not client.folder.exists() and contents(neighbour) == before
    assert list(listed(client)) == [f"{SPEC}-2:Q4_K_M"]


def test_links_are_not_followed_out_of_the_repository(client, tmp_path):
    snapshot = client.download()
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine").write_text("mine")
    (snapshot / "folder").symlink_to(outside)
    (snapshot / "file").symlink_to(outside / "mine")
    # This is how huggingface_hub shares a blob between repositories.
    blob = (snapshot / FIRST).resolve()
    blob.symlink_to(blob.rename(outside / "shared"))
    (client.folder / "notes.txt").write_text("notes")
    result = remove(client, SPEC)
    assert "hf cache prune" in result.stderr and "freed 293." in result.stdout
    assert contents(outside) == {"mine": b"mine", "shared": NEEDED[FIRST]}
    assert os.listdir(client.folder) == ["notes.txt"]


def test_unfinished_files_are_a_download_of_their_own_and_are_safe_while_locked(client, snapshot):
    unfinished = client.folder / "blobs/abc.incomplete"
    unfinished.write_bytes(noise(1, 1024))
    assert listed(client)[f"{SPEC}:incomplete"] == "1.0 KiB"
    with open(client.cache / ".locks/models--owner--model/abc.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process" in last_line(remove(client, f"{SPEC}:incomplete", expect=1))
    assert unfinished.exists()
    remove(client, f"{SPEC}:incomplete")
    assert blobs(client) == ids(NEEDED | SMALL)
