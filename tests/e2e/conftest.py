import bz2
import collections
import functools
import gc
import json
import os
import shutil
import signal

# Read when numpy and torch load. Their idle threads would spin on the cores that the programs need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Without this, huggingface_hub calls the real hub even when it is pointed at the mock.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import checkpoint_gguf
import pytest
import zstandard
from suites import suite_of
from support import QUANTISED, RECORDED_FOLDER, ROOT, Reference, execute, shared

# The references' modules hold a million objects, and the collector would walk them again and again.
gc.set_threshold(100_000)
# Whatever started the tests may ignore these, as nohup does. The programs inherit an ignored signal, but not a handler.
for number in signal.SIGHUP, signal.SIGTSTP:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Keeps CI within its time. The address sanitizer is slow, so it gets only the first case of each plain test."""
    if os.environ.get("OFFLOAD_THOROUGH"):
        return
    for item in items:
        if item.get_closest_marker("thorough"):
            item.add_marker(pytest.mark.skip(reason="it takes long; OFFLOAD_THOROUGH=1 runs it"))
    if os.environ.get("OFFLOAD_SANITIZER") != "address":
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    left_out = {item for group in cases.values() for item in group[1:]}
    left_out |= {item for item in items if suite_of(item) == "references"}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def private_profiles(tmp_path, monkeypatch):
    """Keeps usage profiles out of the user's cache, while downloads still go to the usual place."""
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


@pytest.fixture(scope="session")
def recorded_model(tmp_path_factory):
    """By name, a checkpoint from tests/data/models, with the logits that transformers gave for it."""

    @functools.cache
    def unpack(name):
        recorded, folder = RECORDED_FOLDER / name, tmp_path_factory.mktemp(name)
        for settings in [recorded / "config.json", *recorded.glob("tokenizer*.json")]:
            shutil.copyfile(settings, folder / settings.name)
        (folder / "model.safetensors").write_bytes(bz2.decompress((recorded / "model.safetensors.bz2").read_bytes()))
        return Reference.read(folder, recorded)

    return unpack


@pytest.fixture(scope="session")
def recorded_gguf(tmp_path_factory, recorded_model):
    """By name, a recorded model as a GGUF. The name is QUANTISED or one of FAMILIES."""

    @functools.cache
    def convert(name):
        checkpoint, folder = recorded_model(name), tmp_path_factory.mktemp(f"{name}-gguf")
        checkpoint_gguf.convert(checkpoint.model, folder / "model.gguf", quantised=name == QUANTISED)
        return Reference(min(folder.glob("*.gguf")), checkpoint.tokens, checkpoint.logits)

    return convert


@pytest.fixture(scope="session")
def recorded(recorded_model, recorded_gguf):
    """By name, any of RECORDED: QUANTISED as its GGUF, and the others as checkpoints."""
    return lambda name: recorded_gguf(name) if name == QUANTISED else recorded_model(name)


@pytest.fixture(scope="session")
def gguf_fixture(tmp_path_factory):
    """By name, a GGUF that llama.cpp's converter wrote."""

    @functools.cache
    def unpack(name):
        folder = shared(f"fixtures/{name}")
        if parts := sorted(folder.glob("*.gguf")):
            return Reference.read(parts[0], folder)
        model = tmp_path_factory.mktemp(name) / "model.gguf"
        with zstandard.open(folder / "model.gguf.zst") as packed:
            model.write_bytes(packed.read())
        return Reference.read(model, folder)

    return unpack


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """By family and seed, a Hugging Face folder that transformers wrote. Keywords change its config."""
    import tiny_model

    made = {}

    def build(family, seed=0, **changes):
        key = repr((family, seed, changes))
        if key not in made:
            folder = tmp_path_factory.mktemp(f"{family}-{seed}-")
            tiny_model.build(family, folder, seed, changes=changes)
            made[key] = Reference.read(folder, folder)
        return made[key]

    return build


@pytest.fixture(scope="session")
def demo_model(tmp_path_factory):
    """A small GGUF with a byte vocabulary, wired to continue the alphabet."""
    model = tmp_path_factory.mktemp("demo") / "demo.gguf"
    execute("tests/drivers/demo-model", model)
    return model


@pytest.fixture
def lenient(monkeypatch):
    """Let the reference do the two things that templates edited for GGUF files need and transformers refuses."""
    import jinja2.sandbox

    monkeypatch.setattr(jinja2.sandbox, "modifies_known_mutable", lambda *_: False)
    monkeypatch.setitem(jinja2.defaults.DEFAULT_FILTERS, "from_json", json.loads)


@pytest.fixture(scope="session")
def turns_by_suite(tmp_path_factory):
    from turn_support import TEMPLATES, Turns, source

    @functools.cache
    def build(suite):
        if suite == "references":
            sources = [source(name) for name in TEMPLATES]
        else:
            sources = [path.read_text() for path in sorted(ROOT.glob("tests/data/templates/*.jinja"))]
        return Turns(tmp_path_factory.mktemp("vocabulary"), sources)

    return build


@pytest.fixture
def turns(request, turns_by_suite):
    """A vocabulary, and the driver of turns. In a reference test it has every published template's special tokens."""
    return turns_by_suite(suite_of(request.node))
