"""A real offload-serve on loopback, and the models that its tests run."""

import functools
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import scripted_model
from support import BUILD, EMULATOR

PATIENCE = 60  # seconds; nothing should come near it
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def user(text):
    return {"role": "user", "content": text}


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


class Server:
    """Leaving the `with` block sends SIGTERM, after which the server must exit with 0."""

    def __init__(self, folder, model, *flags, program="offload-serve", variables=None, under=()):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.cache = Path(folder) / "cache"
        from huggingface_hub.constants import HF_HOME

        environment = os.environ | {"XDG_CACHE_HOME": str(self.cache), "HF_HOME": HF_HOME, "OFFLOAD_API_KEY": ""}
        environment |= {"LLAMA_API_KEY": ""} | (variables or {})
        named = ["-m", model] if model else []
        command = [*under, *EMULATOR, BUILD / program, *map(str, [*named, "--port", 0, "-t", 1, *flags])]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, env=environment)
        try:
            self.port = int(wait_until(self.announced_port, 10 * PATIENCE))
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"

    def announced_port(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on http://127.0.0.1:(\d+)\n", self.log)
        return found and found[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode != -signal.SIGKILL:
            self.stop()

    def stop(self):
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE) == 0, self.log
        finally:
            self.process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @functools.cached_property
    def openai(self):
        import openai

        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url + "/v1", api_key="none", max_retries=0, http_client=client)

    @functools.cached_property
    def anthropic(self):
        import anthropic

        client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=600, http_client=client)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, for getresponse or close."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def request(self, *arguments, **options):
        """The response, with its `text`."""
        connection = self.send(*arguments, **options)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def json(self, *arguments, expect=200, **options):
        response = self.request(*arguments, **options)
        assert response.status == expect, response.text
        return json.loads(response.text)

    def figure(self, name):
        return self.json("/status")[name]

    def occupy(self):
        """Starts a reply that goes on until the returned connection is closed."""
        running = self.figure("requests_running")
        connection = self.send("/v1/completions", {"prompt": "x"} | scripted_model.choose("endless"))
        wait_until(lambda: self.figure("requests_running") > running)
        return connection


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) << 10


def read_event(response):
    """The data of a stream's next event."""
    while not (line := response.readline()).startswith(b"data: "):
        assert line, "the stream ended"
    return json.loads(line.removeprefix(b"data: "))


def with_tokenizer(checkpoint, folder):
    """A random checkpoint with a tokenizer of bytes and a chat template beside it."""
    import tokenizers

    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(checkpoint / name)
    config = json.loads((folder / "config.json").read_text())
    size = config.get("text_config", config)["vocab_size"]
    tokens = ["<|pad|>", *reversed(scripted_model.CONTROL)]  # the checkpoints end a text with token 2
    tokens += [scripted_model.spell(bytes([byte])) for byte in range(256)]
    tokens += [f"word{token}" for token in range(len(tokens), size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(scripted_model.TEMPLATE)
    return folder
