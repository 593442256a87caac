"""Reused prefixes must change nothing. Every reply of these random models is checked."""

import concurrent.futures
import functools
import json
import random
import re
import shutil
import signal
import stat

import jsonschema
import pytest
import scripted_model
from checked_model import EXACT, Model, text
from family_support import edit, transformers_reference
from server_support import Server, memory, read_event, user, wait_until
from support import BUILD, MIB, ROOT, execute, unsanitized

SIMULATED_SERVER = "tests/gpu/simulator/offload-serve-sim"
FORGETFUL = ["qwen3_5_moe", "gemma4"]  # a recurrent model and a windowed one
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class ModelInTransformers(Model):
    """Its replies are checked against transformers."""

    def logits(self, tokens):
        return transformers_reference(self.path, tokens).logits


@pytest.fixture(scope="module")
def models(recorded_model, tmp_path_factory):
    @functools.cache
    def build(family="qwen3_moe", kind=Model):
        return kind(recorded_model(family).model, tmp_path_factory.mktemp("served") / family)

    return build


@pytest.mark.reference
@pytest.mark.slow
def test_turn_two_of_a_long_conversation_computes_only_its_new_tokens(models, tmp_path):
    model = models(kind=ModelInTransformers)
    messages = [user("".join(random.Random(0).choices("abcdefgh ", k=2000)))]
    with Server(tmp_path, model.path, *EXACT) as server:
        options = {"model": "any", "max_tokens": 4, "logprobs": True, "extra_body": model.members}
        first = server.openai.chat.completions.create(messages=messages, **options)
        computed = server.figure("prefill_tokens_total")
        said = first.choices[0].message.content
        messages += [{"role": "assistant", "content": said}, user("And then?")]
        second = server.openai.chat.completions.create(messages=messages, **options)
        new = second.usage.prompt_tokens - first.usage.total_tokens + 1
        assert server.figure("prefill_tokens_total") - computed == new < 40

    opening, closing = f"<|im_start|>user\n{messages[0]['content']}", "<|im_end|>\n<|im_start|>assistant\n"
    prompt = model.tokenizer.encode(opening + closing).ids + [model.ids[word] for word in re.findall(r"word\d+", said)]
    prompt += model.tokenizer.encode("<|im_end|>\n<|im_start|>user\nAnd then?" + closing).ids
    entries = second.choices[0].logprobs.content
    model.check(prompt, [entry.token for entry in entries], [entry.logprob for entry in entries])


@pytest.mark.parametrize("family", [slow("qwen3_moe"), FORGETFUL[0], slow(FORGETFUL[1])])
@pytest.mark.parametrize(
    "kind", [Model, pytest.param(ModelInTransformers, marks=[pytest.mark.reference, pytest.mark.slow])]
)
def test_prefixes_survive_edits_side_requests_and_a_restart(models, tmp_path, family, kind):
    model, forgets = models(family, kind), family in FORGETFUL
    flags = (*EXACT, "-b", 32, "--state-dir", tmp_path / "states")
    opening = text(0, 300)
    with Server(tmp_path, model.path, *flags) as server:
        first = model.complete(server, opening, cached=0)
        second = model.complete(server, first + text(1, 400), cached=303)
        # The first reply is rendered differently: a checkpoint lies just before it.
        edited = model.complete(server, opening + text(2, 200), cached=299 if forgets else 300)
        # Two conversations show where they fork, and the third finds a checkpoint there.
        model.complete(server, opening[:150] + text(3, 200), cached=0 if forgets else 150)
        model.complete(server, opening[:150] + text(4, 200), cached=150)
        model.complete(server, text(5, 40), cached=0)
        edited = model.complete(server, edited + text(6, 10), cached=len(edited) - 1)
        assert "from a saved state" in server.log and "diverged at token 150" in server.log
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "states").iterdir()} == {0o600}
    with Server(tmp_path, model.path, *flags) as server:
        model.complete(server, edited + text(7, 10), cached=len(edited) - 1)
        model.complete(server, second + text(8, 10), cached=len(second) - 1)


def test_damaged_foreign_and_surplus_states(models, tmp_path):
    model, folder = models(), tmp_path / "states"
    flags, prompts = (*EXACT, "--state-dir", folder), [text(seed, 100) for seed in range(3)]
    with Server(tmp_path, model.path, *flags) as server:
        for prompt in prompts:
            model.ask(server, prompt)
    (folder / "letter.txt").write_text("not the server's")
    with Server(tmp_path, models("mixtral").path, *flags) as server:
        models("mixtral").complete(server, prompts[0], cached=0)
        server.process.kill()
        server.process.wait()

    files = sorted(folder.glob("*.state"))
    size = files[0].stat().st_size
    assert len(files) == 3
    for file, place in zip(files, [33, size // 2, None], strict=True):
        content = bytearray(file.read_bytes())
        if place:
            content[place] ^= 1
        file.write_bytes(content if place else content[:-1])
    with Server(tmp_path, model.path, *flags, "--state-size", int(2.5 * size)) as server:
        for prompt in prompts:
            model.complete(server, prompt, cached=0)
        for seed in (3, 4, 5):
            model.complete(server, text(seed, 100), cached=0)
        assert len(list(folder.glob("*.state"))) == 2
        model.complete(server, text(4, 100), cached=99)
        model.complete(server, text(6, 400), cached=0)
    assert "removing it" in server.log and "raise --state-size" in server.log
    assert (folder / "letter.txt").exists()


def test_nothing_of_a_conversation_outlives_a_killed_server(models, tmp_path):
    with Server(tmp_path, models().path, "--no-profile") as server:
        for seed in range(2):
            models().ask(server, text(seed, 40))
        assert models().ask(server, text(0, 40))["usage"]["prompt_tokens_details"]["cached_tokens"] == 39
        server.json("/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 4} | models().members)
        server.process.kill()
        server.process.wait()
    assert list((server.cache / "offload").iterdir()) == []


def test_a_default_server_leaves_other_folders_alone(models, tmp_path):
    folder = tmp_path / "cache/offload/serve-states"
    with Server(tmp_path, models().path, *EXACT, "--state-dir", folder) as keeper:
        for seed in range(2):
            models().ask(keeper, text(seed, 40))
        with Server(tmp_path, models().path):
            models().complete(keeper, text(0, 40), cached=39)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
def test_an_idle_conversation_survives_the_servers_end(models, tmp_path, ending):
    model, flags = models(), (*EXACT, "--parallel", 2, "--state-dir", tmp_path / "states")
    with Server(tmp_path, model.path, *flags) as server:
        conversation = model.complete(server, text(0, 100), cached=0)
        if ending == signal.SIGKILL:
            wait_until(lambda: list(tmp_path.glob("states/*.state")))
        server.process.send_signal(ending)
        server.process.wait(timeout=60)
    with Server(tmp_path, model.path, *flags) as server:
        model.complete(server, conversation + text(1, 5), cached=len(conversation) - 1)


def with_yarn(checkpoint, folder):
    config = json.loads((checkpoint.model / "config.json").read_text())
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    return edit(folder, checkpoint, rope_parameters=config["rope_parameters"] | yarn)


def with_other(part):
    """Only the last half of one resident matrix changes, or one expert's."""

    def change(tensors):
        [name] = [name for name in tensors if "layers.0." in name and part in name]
        tensors[name][0 if "experts" in part else len(tensors[name]) // 2 :] *= -1
        return tensors

    return lambda checkpoint, folder: edit(folder, checkpoint, arrays=change)


RELATIVES = {"yarn": with_yarn, "attention": with_other("o_proj.weight"), "expert": with_other("experts.3.down_proj")}


@pytest.mark.parametrize("relative", RELATIVES)
def test_a_close_relative_does_not_take_a_models_states(models, recorded_model, tmp_path, relative):
    other = Model(RELATIVES[relative](recorded_model("qwen3_moe"), tmp_path).model, tmp_path / "other")
    for model in models(), other:
        with Server(tmp_path, model.path, *EXACT, "--state-dir", tmp_path / "states") as server:
            model.complete(server, text(0, 200), cached=0)


@pytest.mark.parametrize("yarn", [False, True])
def test_a_version_1_state_is_used_only_by_the_model_that_computed_it(tmp_path, yarn):
    """The release's server wrote the state for the model without YaRN, with --kv-type f32."""
    states = shutil.copytree(ROOT / "tests/data/server-v1", tmp_path / "states")
    model = scripted_model.write_attentive(tmp_path / "model.gguf", yarn)
    request = {"prompt": text(0, 48) + text(1, 4), "max_tokens": 2, "logprobs": 1, "temperature": 0}
    with Server(tmp_path, model, *EXACT) as fresh, Server(tmp_path, model, *EXACT, "--state-dir", states) as server:
        expected, reply = fresh.json("/v1/completions", request), server.json("/v1/completions", request)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (0 if yarn else 48)
    assert ("may be another model's" in server.log) == yarn
    logprobs = [each["choices"][0]["logprobs"]["token_logprobs"] for each in (reply, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert len(list(states.glob("*.state"))) == 2


@unsanitized
@pytest.mark.filterwarnings("ignore:deprecated")
def test_32_clients_half_of_them_hanging_up(models, tmp_path):
    model, flags = models(), (*EXACT, "-c", 50_000, "--parallel", 4, "-b", 16)
    refusal = execute("offload-serve", "-m", model.path, "--port", 0, "-t", 1, *flags, "--mem", "1M", expect=1)
    budget = int(re.search(r"--mem (\d+)M", refusal.stderr)[1]) * MIB

    def client(number):
        prompt = text(0, 40) + text(number, 20 + 3 * number)
        if number % 2:
            options = {"prompt": prompt, "max_tokens": 16, "logprobs": 0, "extra_body": model.members}
            return prompt, server.openai.completions.create(model="any", **options).to_dict()
        connection = server.send("/v1/completions", {"prompt": prompt, "stream": number % 8 > 0} | model.members)
        response = connection.getresponse() if number % 8 else None
        for _ in range(number % 8 - 1):
            read_event(response)
        (response or connection).close()
        connection.close()

    with Server(tmp_path, model.path, *flags, "--mem", budget) as server:
        assert server.openai
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            answers = list(filter(None, pool.map(client, range(32))))
        wait_until(lambda: server.figure("requests_running") + server.figure("requests_waiting") == 0)
        assert server.figure("generated_tokens_total") < 49_000  # as many as one reply that went on unheard
        assert memory(server, "VmHWM") <= budget
    assert [len(model.check_completion(*answer)) for answer in answers] == [16] * 16


def test_sleep_frees_the_model_and_keeps_conversations(models, tmp_path):
    model = models()
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    with Server(tmp_path, model.path, *EXACT, "--sleep-idle-seconds", 0.3) as server:
        conversation = model.complete(server, text(0, 100), cached=0)
        for turn in range(2):
            wait_until(lambda: server.json("/health")["asleep"])
            assert server.figure("experts_in_ram") == 0 and list(server.cache.glob("offload/*.profile"))
            server.json("/v1/messages/count_tokens", {"messages": [user("Hi")]})
            assert server.json("/health")["asleep"]
            conversation = model.complete(server, conversation + text(turn, 10), cached=len(conversation) - 1)
        assert server.figure("prefill_tokens_total") == 100 + 2 * 11
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        reply = server.json(
            "/v1/chat/completions", {"messages": [user("Hi")], "response_format": form, "max_tokens": 200}
        )
        jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)


@pytest.mark.skipif(not (BUILD / SIMULATED_SERVER).exists(), reason="this build has no CUDA simulator")
def test_conversations_survive_a_gpu_that_fails_in_mid_reply(models, tmp_path):
    model, flags = models(), (*EXACT, "--parallel", 2, "--state-dir", tmp_path / "states")
    with Server(tmp_path, model.path, *flags, program=SIMULATED_SERVER) as server:
        restored = model.complete(server, text(0, 40), cached=0)
        assert (server.figure("device"), server.figure("gpu_fallback")) == ("cuda", None)

    # The self-test is remembered, so the fault comes after the first request, in the long reply to the second.
    fault = {"CUDA_SIM_KERNEL": "attend_tiles", "CUDA_SIM_FAIL": "fault:40"}
    with Server(tmp_path, model.path, *flags, program=SIMULATED_SERVER, variables=fault) as server:
        restored = model.complete(server, restored + text(1, 5), cached=len(restored) - 1)
        assert "from a saved state" in server.log and "CPU" not in server.log
        model.check_completion(text(2, 20), model.ask(server, text(2, 20), count=30))
        assert "illegal memory access was encountered; carrying on from the CPU" in server.log
        model.complete(server, restored + text(3, 5), cached=len(restored) - 1)
        wait_until(lambda: (server.figure("device"), server.figure("gpu_fallback")) == ("cpu", "error"))
