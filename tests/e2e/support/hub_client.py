"""Sample repositories for the mock hub, and a client that runs the hub driver against it."""

import json
import random
import subprocess
from pathlib import Path

from mock_hub import REPOSITORY, blob_id
from support import BUILD

DRIVER = BUILD / "tests/drivers/hub-driver"
SPEC = f"hf:{REPOSITORY}"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
ALWAYS = 1000


def noise(seed, size=300_000):
    return random.Random(seed).randbytes(size)


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


NEEDED = {
    "config.json": b'{"model_type": "mixtral"}',
    "generation_config.json": b"",
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    INDEX: index_of(FIRST, SECOND, FIRST),
    FIRST: noise(1),
    SECOND: noise(2),
}
SAFETENSORS = NEEDED | {"README.md": b"hello", "consolidated.safetensors": noise(3), "m-Q8_0.gguf": noise(4)}
SPLIT = {f"Q8 0/m-Q8_0-0000{part}-of-00002.gguf": noise(part) for part in (1, 2)}
GGUFS = SPLIT | {"m-Q4_K_M.gguf": noise(5, 5_000_000), "mmproj-Q8_0.gguf": noise(6), "config.json": b"{}"}


class Client:
    """Runs the driver against the mock hub, with a cache of its own."""

    def __init__(self, hub, home):
        self.cache = home / "hub"
        self.folder = self.cache / "models--owner--model"
        self.environment = hub.environment(home)

    def start(self, *words, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([DRIVER, *map(str, words)], env=self.environment | variables, **pipes)

    def finish(self, process, status=0):
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
        self.errors = errors.decode()
        assert process.returncode == status, self.errors
        return output

    def run(self, *words, **variables):
        return self.finish(self.start(*words, **variables))

    def download(self, spec=SPEC, **variables):
        return Path(self.run("download", spec, **variables).decode().strip())

    def error(self, *words, **variables):
        self.finish(self.start(*(words or ("download", SPEC)), **variables), status=1)
        return self.errors.splitlines()[-1]

    def leave_partial(self, name, data):
        (self.folder / "blobs").mkdir(parents=True)
        (self.folder / f"blobs/{blob_id(name, NEEDED[name])}.incomplete").write_bytes(data)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ranges(hub, name):
    return [request.headers.get("Range") for request in hub.file_requests(name)]
