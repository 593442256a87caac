"""Replies keep flowing while the server saves a conversation, for whatever reason it does so.

The disk is made slow, and the trace and the disk's writes go to one log, which then shows the order of the two.
"""

import json
import signal

import pytest
from checked_model import EXACT, Model, text
from fault_support import preloaded
from server_support import Server, wait_until

RECURRENT = "qwen3_5_moe"
LAYER = "slow-saves: a layer"
ENDLESS = ("-c", 100_000)


@pytest.fixture
def serve(recorded_model, tmp_path):
    def start(family, *flags):
        model = Model(recorded_model(family).model, tmp_path / family)
        # A draft could use up, in one pass, the room that the server keeps for saving. With no --state-dir,
        # the passing of time starts no save.
        flags = (*EXACT, "--draft", "off", "--trace-out", "/dev/stderr", *flags)
        return model, Server(tmp_path, model.path, *flags, variables=preloaded("slow-saves"))

    return start


def start_endless_reply(server, model, prompt):
    computed = server.figure("prefill_tokens_total")
    connection = server.send("/v1/completions", {"prompt": prompt, "max_tokens": -1} | model.members)
    wait_until(lambda: server.figure("prefill_tokens_total") == computed + len(prompt))
    return connection


def ask_together(server, model, prompts, count):
    """The server stands still while the requests are sent, so that none gets a head start."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        bodies = [{"prompt": prompt, "max_tokens": count, "logprobs": 0} | model.members for prompt in prompts]
        connections = [server.send("/v1/completions", body) for body in bodies]
    finally:
        server.process.send_signal(signal.SIGCONT)
    completions = [json.load(connection.getresponse()) for connection in connections]
    for connection in connections:
        connection.close()
    return completions


def assert_tokens_came_between_layers(log):
    """The log must hold a save of several layers, and a decoded token between any two of them."""
    events = "".join("L" if line == LAYER else "d" for line in log.splitlines() if line.startswith((LAYER, "d\t")))
    assert events.count("L") >= 2 and "LL" not in events


def test_a_displaced_conversation(serve):
    model, server = serve("qwen3_moe", *ENDLESS, "--parallel", 2)
    with server:
        busy = start_endless_reply(server, model, text(0, 20))
        first = model.complete(server, text(1, 300), cached=0)
        model.complete(server, text(2, 300), cached=0)
        model.complete(server, first + text(3, 5), cached=len(first) - 1)
        assert_tokens_came_between_layers(server.log)
        busy.close()


def test_a_checkpoint(serve):
    model, server = serve(RECURRENT, *ENDLESS, "--parallel", 2)
    with server:
        busy = start_endless_reply(server, model, text(0, 10))
        model.complete(server, text(1, 300), cached=0)
        model.complete(server, text(1, 300), cached=299)
        assert_tokens_came_between_layers(server.log)
        busy.close()


def test_the_prefix_of_a_running_reply(serve):
    model, server = serve("qwen3_moe", *ENDLESS, "--parallel", 2)
    with server:
        busy = start_endless_reply(server, model, text(0, 400))
        model.complete(server, text(0, 400)[:300] + text(1, 20), cached=300)
        assert_tokens_came_between_layers(server.log)
        busy.close()


@pytest.mark.slow
def test_a_recurrent_reply_whose_prefix_is_saved_waits_alone(serve):
    """Its next token would overwrite the state, so only the third reply can go on."""
    model, server = serve(RECURRENT, *ENDLESS, "--parallel", 3)
    with server:
        busy = start_endless_reply(server, model, text(0, 10))
        source = start_endless_reply(server, model, text(1, 3900))
        model.complete(server, text(1, 3900) + text(2, 20), cached=3899)
        assert_tokens_came_between_layers(server.log)
        source.close()
        busy.close()


@pytest.mark.slow
def test_an_idle_conversation_whose_room_a_reply_needs(serve):
    model, server = serve("qwen3_moe", "--parallel", 2)
    with server:
        idle = model.complete(server, text(0, 3700), cached=0)
        assert len(model.check_completion(text(1, 30), model.ask(server, text(1, 30), 1200))) == 1200
        assert_tokens_came_between_layers(server.log)
        model.complete(server, idle + text(2, 5), cached=len(idle) - 1)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param(RECURRENT, marks=pytest.mark.slow)])
def test_replies_that_outgrow_the_shared_context_take_turns(serve, family):
    model, server = serve(family, "-c", 2048, "--parallel", 3)
    prompts = [text(seed, 15) for seed in range(3)]
    with server:
        completions = ask_together(server, model, prompts, 1300)
        assert "the others fill the context" in server.log
        assert server.figure("decode_tokens_total") > 1.5 * server.figure("decode_batches_total")
        assert server.figure("prefill_tokens_total") == 3 * 15
        assert_tokens_came_between_layers(server.log.partition("stopped at its limit")[0])
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(model.check_completion(prompt, completion)) == 1300
