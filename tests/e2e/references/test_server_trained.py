"""A trained MoE behind the server, with a quarter of its experts in memory, through the official clients."""

import datetime
import json
import uuid
from typing import Annotated

import pydantic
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


class Booking(pydantic.BaseModel):
    id: uuid.UUID
    day: datetime.date
    flight: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}[0-9]{3}$")]


BOOKED = "Record this booking: id 3f2b8c1e-9d4a-4b6f-8a57-0c1d2e3f4a5b, day 2027-03-09, flight lh 123."


def test_the_openai_client_parses_a_model(server):
    reply = server.openai.chat.completions.parse(model="any", messages=[user(BOOKED)], response_format=Booking)
    booking = reply.choices[0].message.parsed
    assert str(booking.id) in BOOKED and booking.day == datetime.date(2027, 3, 9)


@pytest.mark.parametrize("way", ["ToolOutput", "NativeOutput"])
def test_pydantic_ai_gets_its_output_without_a_retry(server, way):
    import openai
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    connection = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="none", http_client=connection)
    model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
    result = pydantic_ai.Agent(model, output_type=getattr(pydantic_ai, way)(Booking), retries=0).run_sync(BOOKED)
    assert str(result.output.id) in BOOKED and result.output.day == datetime.date(2027, 3, 9)
