"""A trained MoE behind the server, with a quarter of its experts in memory, through the official clients."""

import json

import pytest
from server_support import WEATHER, Server, memory, user, wait_until
from support import offload_run

pytestmark = pytest.mark.slow

MODEL = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    fetched = offload_run("-m", MODEL, "--tokens", 1, "-n", 0, "--no-profile", expect=None, timeout=1800)
    if fetched.returncode == 1 and "hf:" in fetched.stderr:
        pytest.skip(f"the hub does not serve it: {fetched.stderr}")
    flags = ("--cache-slots", 192, "-c", 2048, "-t", 2, "--temp", 0, "--sleep-idle-seconds", 2)
    with Server(tmp_path_factory.mktemp("trained"), MODEL, *flags) as running:
        yield running


def test_a_conversation_with_a_sleep_between_its_turns(server):
    options = {"model": "any", "max_tokens": 16, "system": "Answer in a few words."}
    messages = [user("My cat is called Biscuit. Say hello to her.")]
    first = server.anthropic.messages.create(messages=messages, **options)
    awake = memory(server, "VmRSS")
    wait_until(lambda: server.json("/health")["asleep"])
    assert memory(server, "VmRSS") < awake / 8
    messages += [{"role": "assistant", "content": first.content}, user("What is my cat's name?")]
    with server.anthropic.messages.stream(messages=messages, **options) as stream:
        second = stream.get_final_message()
    assert "Biscuit" in second.content[-1].text
    assert second.usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens - 1


def test_a_tool_call_round_trips(server):
    options = {"model": "any", "max_tokens": 40, "tools": [{"type": "function", "function": WEATHER}]}
    messages = [user("What is the weather in Paris?")]
    first = server.openai.chat.completions.create(messages=messages, tool_choice="required", **options)
    [call] = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Rain, 17 degrees"}]
    second = server.openai.chat.completions.create(messages=messages, **options)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
