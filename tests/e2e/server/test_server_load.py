"""The server's guards, and how it behaves when it is busy, crowded, left alone or told to stop."""

import concurrent.futures
import contextlib
import json
import re
import shutil
import socket
import time

import gguf
import pytest
import scripted_model
from prometheus_client.parser import text_string_to_metric_families
from scripted_model import choose
from server_support import Server, memory, read_event, user, wait_until
from support import MIB, execute, unsanitized

HI = {"messages": [user("Hi")], "temperature": 0}
CHAT = "/v1/chat/completions"
LONG = ("-c", 400_000, "--max-body", "8M")  # room for an endless reply


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


def test_key(model, tmp_path):
    with Server(tmp_path, model, "--api-key", "secret") as server:
        for wrong in ("", "Bearer ", "Bearer secre", "Bearer secretsecret", "secret"):
            assert server.json(CHAT, HI, {"Authorization": wrong}, expect=401)["error"]["code"] == "invalid_api_key"
        assert server.json("/v1/messages", HI, expect=401)["error"]["type"] == "authentication_error"
        statuses = {path: server.request(path).status for path in ("/", "/health", "/metrics", "/status", "/v1/models")}
        assert statuses == {"/": 200, "/health": 200, "/metrics": 401, "/status": 401, "/v1/models": 401}
        server.json(CHAT, HI, {"Authorization": "Bearer secret"})
        server.json("/v1/messages", HI, {"x-api-key": "secret"})
        assert "secret" not in server.log


def test_hosts_origins_and_paths(model, tmp_path):
    with Server(tmp_path, model, "--allow-origin", "http://app.test", "--allow-host", "proxy.test") as server:
        for host in ("localhost", "LOCALHOST:1", "127.0.0.1:1", "[::1]:1", "proxy.test:1"):
            server.json("/health", headers={"Host": host})
        for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "[", "x" * 999):
            assert "--allow-host" in server.json("/health", headers={"Host": host}, expect=403)["error"]["message"]
        for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
            refusal = server.request(CHAT, HI, {"Origin": origin})
            assert (refusal.status, refusal.getheader("Access-Control-Allow-Origin")) == (403, None)
        assert server.figure("requests_total") == 0
        server.json(CHAT, HI, {"Origin": server.url})
        asking = {"Origin": "http://app.test", "Access-Control-Request-Headers": "authorization"}
        assert (
            server.request(CHAT, None, asking, "OPTIONS").getheader("Access-Control-Allow-Headers") == "authorization"
        )
        assert server.request(CHAT, HI, asking).getheader("Access-Control-Allow-Origin") == "http://app.test"
        server.json("/v1/embeddings", HI, expect=404)
        assert server.request(CHAT).getheader("Allow") == "POST"


def test_failures_at_the_start(model, tmp_path):
    def serve(*flags, expect=1):
        return execute("offload-serve", "--port", 0, *flags, expect=expect, timeout=60).stderr

    missing = ("-m", tmp_path / "missing.gguf")
    assert "set --api-key" in serve(*missing, "--host", "0.0.0.0")
    assert "set --api-key" not in serve(*missing, "--host", "0.0.0.0", "--api-key", "k") + serve(*missing)
    assert "--parallel takes" in serve("-m", model, "--parallel", 0, expect=2)
    assert "cannot keep conversations" in serve("-m", model, "--state-dir", model / "below")
    (tmp_path / "bad.jinja").write_text("{% if %}")
    assert "line 1" in serve("-m", model, "--chat-template-file", tmp_path / "bad.jinja")
    with Server(tmp_path, model) as server:
        assert "choose another --host or --port" in serve("-m", model, "--port", server.port)


def test_size_limits(model, tmp_path):
    with Server(tmp_path, model, "--max-body", "64K") as server:
        large = json.dumps({"messages": [user("x" * 3_000_000)]}).encode()
        for body, headers in [(large, {}), (iter([large]), {}), (b"", {"Content-Length": str(1 << 40)})]:
            assert "--max-body" in server.json(CHAT, body, headers, expect=413)["error"]["message"]
        assert "too many values" in server.json(CHAT, {"a": [{}] * 9000}, expect=413)["error"]["message"]
        server.json(CHAT, HI)


@pytest.mark.threaded
def test_a_busy_server_answers_queues_and_refuses(model, tmp_path):
    with Server(tmp_path, model, *LONG, "--queue", 3) as server:
        busy = server.occupy()
        bodies = {CHAT: HI, "/v1/messages": HI, "/v1/responses": {"input": "Hi", "temperature": 0}}
        streams = [server.send(path, body | {"stream": True}).getresponse() for path, body in bodies.items()]
        refusal = server.request(CHAT, HI)
        assert (refusal.status, refusal.getheader("Retry-After")) == (429, "5")
        assert server.json("/health")["status"] == "ok"
        assert server.json("/v1/messages/count_tokens", HI)["input_tokens"] > 0

        chat, messages, responses = streams
        assert [read_event(chat)["choices"][0]["delta"] for _ in range(2)][1] == {}
        kinds = ["message_start", "ping", "content_block_start", "content_block_delta"]
        assert [read_event(messages)["type"] for _ in kinds] == kinds
        assert [read_event(responses)["type"] for _ in range(3)][2] == "response.in_progress"
        families = text_string_to_metric_families(server.request("/metrics").text)
        metrics = {sample.name: sample.value for family in families for sample in family.samples}
        counts = [metrics[f"offload_requests_{name}"] for name in ("running", "waiting", "refused_total")]
        assert counts == [1, 3, 1] and metrics["offload_decode_tokens_total"] > 0

        busy.close()
        assert all(b"re, wor" in stream.read() for stream in streams)


@pytest.mark.threaded
def test_hanging_up_cancels_a_prompt_and_a_retry_resumes(model, tmp_path):
    with Server(tmp_path, model, *LONG, "-b", 64) as server:
        connection = server.send("/v1/completions", {"prompt": "x" * 300_000, "stream": True})
        wait_until(lambda: server.figure("prefill_tokens_total") > 0)
        connection.close()
        done = int(wait_until(lambda: re.search(r"cancelled after (\d+) of 300000", server.log))[1])
        assert done % 64 == 0
        usage = server.json("/v1/completions", {"prompt": "x" * (done + 10), "max_tokens": 1})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == done


@pytest.mark.threaded
def test_a_short_request_passes_a_long_one_and_sigterm_ends_both_kinds(model, tmp_path):
    with Server(tmp_path, model, *LONG, "--parallel", 2) as server:
        whole = server.occupy()
        assert server.json(CHAT, HI)["choices"][0]["message"]["content"] == "Hello there, world."
        stream = server.send("/v1/messages", HI | choose("endless") | {"stream": True}).getresponse()
        read_event(stream)
        server.stop()
        assert whole.getresponse().status == 503
        assert stream.read().rstrip().endswith(b'"the server is shutting down"}}')
        assert not list(server.cache.glob("offload/serve-*"))


@unsanitized
def test_the_largest_requests_stay_inside_the_budget(model, tmp_path):
    text, tool = 1_000_000, {"function": {"name": "f", "description": "d" * 500}}
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 30_000})}}
    bodies = [
        {"messages": [user("x" * text)]},
        {"messages": [user("a b\n" * (text // 5))]},
        {"messages": [user("e\u0301" * (text // 3))]},
        {"messages": [user("x")] * 12_000},
        {"messages": [user("x"), {"role": "assistant", "tool_calls": [call]}, user("x")]},
        HI | {"tools": [{"function": tool["function"] | {"name": f"f{i}"}} for i in range(1500)]},
        HI | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": list(range(60_000))}}}},
        HI | {"stop": ["s" * text]},
        HI | {"padding": "x" * (8 * MIB - 100)},
        HI | {"padding": "x" * (8 * MIB - 200_000), "more": [{}] * 24_000},
    ]
    bodies = [json.dumps(body | {"max_tokens": 1}) for body in bodies]
    with Server(tmp_path, model, "-c", 4096) as server:
        before = memory(server, "VmHWM")
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            statuses = {server.request(CHAT, body).status for body in bodies}
            statuses |= {response.status for response in pool.map(lambda body: server.request(CHAT, body), bodies * 3)}
        assert statuses <= {200, 400, 413, 429}
        reserved = float(re.search(r"of which ([\d.]+) MiB is for requests", server.log)[1]) * MIB
        assert memory(server, "VmHWM") - before < reserved
        server.json(CHAT, bodies[-2])  # so nothing of the allowance was lost


def test_a_prompt_has_the_date_of_its_own_request(model, tmp_path):
    later = {"messages": [user("Hi"), {"role": "assistant", "content": "Hello there, world."}, user("More")]}
    with Server(tmp_path, model, "--chat-template-kwargs", '{"dated": true}') as server:
        server.json(CHAT, HI)
        for request in HI, later:
            time.sleep(1.1)  # this template's date counts seconds
            usage = server.json(CHAT, request)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] < len(str(int(time.time())))


def test_the_key_of_a_llama_cpp_script_counts(model, tmp_path):
    with Server(tmp_path, model, variables={"LLAMA_API_KEY": "secret"}) as server:
        server.json(CHAT, HI, expect=401)
        server.json(CHAT, HI, {"Authorization": "Bearer secret"})


def test_idle_connections_shut_nobody_out(model, tmp_path):
    with Server(tmp_path, model, *LONG) as server, contextlib.ExitStack() as idle:
        busy = server.occupy()
        for _ in range(200):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.request("/health").status == 200
        assert server.figure("requests_running") == 1
        busy.close()


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_a_long_reply_with_logprobs_does_not_depend_on_the_memory_for_requests(model, tmp_path, path):
    wanted = {"logprobs": True, "top_logprobs": 20} | HI if path == CHAT else {"logprobs": 20, "prompt": "x"}
    with Server(tmp_path, model, "--max-body", "64K") as server:
        reply = server.json(path, wanted | choose("endless") | {"max_tokens": 2500})
    columns = reply["choices"][0]["logprobs"]
    assert {len(column) for column in columns.values()} == {2500}
    tokens = [entry["token"] for entry in columns["content"]] if path == CHAT else columns["tokens"]
    assert set(tokens) == {" and on"}


def test_a_displaced_conversation_is_saved_between_the_tokens_of_other_replies(model, tmp_path):
    first, second = ({"prompt": [token] * 300, "max_tokens": 1} for token in (70, 71))
    with Server(tmp_path, model, *LONG, "--parallel", 2) as server:
        busy = server.occupy()
        for request in first, second:
            server.json("/v1/completions", request)
        assert server.json("/v1/completions", first)["usage"]["prompt_tokens_details"]["cached_tokens"] == 299
        assert server.figure("requests_running") == 1 and server.figure("states_saved_total") == 2
        busy.close()


def test_one_sequence_that_is_not_finite_does_not_fail_its_batch(model, tmp_path):
    damaged = shutil.copy(model, tmp_path / "damaged.gguf")
    [embeddings] = [t.data for t in gguf.GGUFReader(damaged, "r+").tensors if t.name == "token_embd.weight"]
    embeddings[int(*choose("think")["logit_bias"])] = float("nan")
    embeddings.flush()
    with Server(tmp_path, damaged, *LONG, "--parallel", 2) as server:
        busy = server.occupy()
        assert "not finite" in server.json(CHAT, HI | choose("think"), expect=500)["error"]["message"]
        assert server.figure("requests_running") == 1 and server.figure("requests_failed_total") == 1
        busy.close()
