"""The mock hub and its clients."""

from pathlib import Path

import huggingface_hub
import pytest
from hub_client import SAFETENSORS, Client
from mock_hub import REPOSITORY, MockHub


@pytest.fixture
def hub():
    mock = MockHub()
    mock.publish(SAFETENSORS)
    yield mock
    mock.close()


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path)


@pytest.fixture
def python_download(hub, client, monkeypatch):
    # It tells the hub from a file server by the host name alone.
    hub.files_url = hub.files_url.replace("127.0.0.1", "localhost")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    options = {"cache_dir": client.cache, "endpoint": hub.url, "token": False}
    return lambda name, **more: Path(huggingface_hub.hf_hub_download(REPOSITORY, name, **options, **more))
