"""offload-run on a terminal, and its flags for JSON and thinking."""

import fcntl
import json
import os
import re
import select
import shutil
import signal
import string
import struct
import subprocess
import termios

import jsonschema
import pytest
from fault_support import restricted
from support import BUILD, EMULATOR, offload_run, unsanitized

# The demo model goes on from the prompt's last byte, which here is the last of the user's message.
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
UP, LEFT, CTRL_C, CTRL_D, CTRL_Z = "\x1b[A", "\x1b[D", "\x03", "\x04", "\x1a"


class Terminal:
    """offload-run with stdin and stderr on a pseudo-terminal, and stdout on a pipe."""

    def __init__(self, folder, model, *flags, template=TEMPLATE, launcher=()):
        (folder / "chat.jinja").write_text(template)
        self.stats = folder / "stats.json"
        self.keyboard, other = os.openpty()
        flags = ["-m", model, "--chat-template-file", folder / "chat.jinja", "--stats-json", self.stats, *flags]
        self.process = subprocess.Popen(
            [*launcher, *EMULATOR, BUILD / "offload-run", "--temp", "0", *map(str, flags)],
            stdin=other,
            stdout=subprocess.PIPE,
            stderr=other,
            bufsize=0,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C"},
        )
        self.other, self.screen, self.said = other, b"", b""
        self.wait_for_prompt()

    def wait_until(self, condition):
        for _ in range(6000):
            ready = select.select([self.keyboard, self.process.stdout], [], [], 0.01)[0]
            self.screen += os.read(self.keyboard, 4096) if self.keyboard in ready else b""
            self.said += self.process.stdout.read(4096) if self.process.stdout in ready else b""
            if condition(ready):
                return
        self.process.kill()
        pytest.fail(f"stuck at {self.screen[-300:]}")

    def is_editing(self):
        return not termios.tcgetattr(self.other)[3] & termios.ICANON

    def wait_for_prompt(self):
        self.wait_until(lambda ready: not ready and self.screen.endswith((b"> ", b"\n. ")) and self.is_editing())

    def press(self, keys):
        self.screen = self.said = b""
        os.write(self.keyboard, keys.encode())

    def type(self, keys):
        self.press(keys)
        self.wait_for_prompt()
        return self.said.decode()

    def signal_during_an_echo(self, number):
        """With output suspended, the program reads the first of two keys and then cannot finish its echo."""
        termios.tcflow(self.other, termios.TCOOFF)
        self.press("xy")
        self.wait_until(lambda _: struct.unpack("i", fcntl.ioctl(self.other, termios.FIONREAD, bytes(4))) == (1,))
        self.process.send_signal(number)
        termios.tcflush(self.other, termios.TCIFLUSH)
        termios.tcflow(self.other, termios.TCOON)

    def leave(self, keys=CTRL_D, expect=0):
        self.press(keys)
        self.wait_until(lambda _: self.process.poll() is not None)
        assert self.process.returncode == expect, self.screen
        assert termios.tcgetattr(self.other)[3] & termios.ECHO
        self.process.stdout.close()
        os.close(self.keyboard)
        os.close(self.other)
        return json.loads(self.stats.read_text())


def test_a_conversation_reads_each_token_once(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "-n", 3, "--system", "be")
    assert terminal.type("é a\n") == "bcd\n"
    assert terminal.type("two\\\n") == "" and terminal.type("k\n") == "lmn\n"
    stats = terminal.leave()
    # The last token of a reply is read with the next question.
    assert stats["prompt_tokens"] == len("[system]be[user]é ad[user]two\nk".encode())
    assert stats["generated_tokens"] == 6


def test_editing_history_and_clear(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "-n", 2, "-c", 24)
    assert terminal.type(f"p{LEFT}a\n") == "qr\n"
    assert terminal.type("\n") == "" and terminal.type(f"{UP}\n") == "qr\n"
    assert terminal.type("too much\n") == "" and b"/clear" in terminal.screen
    assert terminal.type("/clear\n") == "" and terminal.type("too much\n") == "ij\n"
    terminal.leave("/exit\n")


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "--ignore-eos", "-c", 60000)
    terminal.press("half a li")
    terminal.wait_until(lambda _: terminal.screen.endswith(b"li"))
    terminal.type(CTRL_C)
    for question, start in ("a\n", b"bc"), ("k\n", b"lm"):
        terminal.press(question)
        terminal.wait_until(lambda _: len(terminal.said) > 2)
        assert terminal.said.startswith(start)
        os.write(terminal.keyboard, CTRL_C.encode())
        terminal.wait_for_prompt()
        assert b"cut short by Ctrl-C" in terminal.screen
    assert terminal.leave()["prompt_tokens"] == len("[user]a[user]k") + 1


@pytest.mark.slow
def test_a_model_that_cannot_go_back_reads_each_token_once(recorded_model, tmp_path):
    model = shutil.copytree(recorded_model("qwen3_next").model, tmp_path / "model")
    vocabulary = {letter: i for i, letter in enumerate(string.ascii_letters + "[]")}
    (model / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    flags = ("-n", 8, "--ignore-eos")
    terminal = Terminal(tmp_path, model, *flags)
    first = terminal.type("one\n")
    terminal.type("two\n")
    terminal.type("/clear\n")
    assert terminal.type("one\n") == first
    assert terminal.leave()["prompt_tokens"] == 3 * len("[user]one") + 1


def test_a_paste_is_one_message(demo_model, tmp_path):
    # The model says "y" if the message arrived exactly, and otherwise "n".
    text = "/* é */\n\tone\x1b[20x\n\nthree\nfour\tend"
    template = "{{ 'x' if messages[-1].content == wanted else 'm' }}"
    flags = ("-n", 1, "--chat-template-kwargs", json.dumps({"wanted": text}))
    terminal = Terminal(tmp_path, demo_model, *flags, template=template)
    assert b"\x1b[?2004h" in terminal.screen
    assert terminal.type("\x1b[200~/* é */\r\tone\x1b[20x\r\rthree\r\nfour\x1b[201~\tend\n") == "y\n"
    assert terminal.type("/clear\n") == "" and terminal.type("other\n") == "n\n"
    assert terminal.leave()["generated_tokens"] == 2 and b"\x1b[?2004l" in terminal.screen


def context_used(terminal):
    return int(re.search(rb"context (\d+) of", terminal.screen)[1])


def test_commands(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "-n", 2, "-c", 999)
    for line, words in (
        ("/help", b"/regen"),
        ("/hlep", b"no command"),
        ("/regen", b"no reply"),
        ("/bye now", b"nothing"),
    ):
        assert terminal.type(f"{line}\n") == "" and words in terminal.screen
    assert terminal.type("/usr/a\n") == "bc\n"
    assert re.search(
        rb"\[cut short by -n: 2 tokens at [\d.]+ tok/s, \d+% cache hits, context 14 of 999]", terminal.screen
    )
    assert terminal.type("/regen\n") == "bc\n" and context_used(terminal) == 14

    terminal.type("/system be brief\n")
    assert terminal.type("/system\n") == "" and b": be brief" in terminal.screen
    assert terminal.type("/regen\n") == "bc\n" and context_used(terminal) == 14 + len("[system]be brief")
    terminal.type('/system ""\n')
    assert terminal.type("/regen\n") == "bc\n" and context_used(terminal) == 14
    terminal.leave("/bye\n")


def test_read_attaches_a_file_to_the_next_message(demo_model, tmp_path):
    for name, content in ("text", b"notes"), ("binary", b"ab\xff"), ("long", b"a" * 200_000):
        (tmp_path / name).write_bytes(content)
    terminal = Terminal(tmp_path, demo_model, "-n", 1, "-c", 999)
    for name, words in ("absent", b"cannot open"), ("binary", b"not text"), ("long", b"not fit"), ("text ", b"will go"):
        assert terminal.type(f"/read {tmp_path / name}\n") == "" and words in terminal.screen
    first = len(f"[user]{tmp_path}/text:\nnotes\n\nab")
    assert terminal.type("a\n") == "b\n" and context_used(terminal) == first
    assert terminal.type("k\n") == "l\n" and context_used(terminal) < first + len("[assistant][user]kl") + 1
    terminal.leave()


def test_a_prompt_can_open_a_chat(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "-n", 2, "-cnv", "-p", "a")
    assert terminal.said == b"bc\n" and terminal.type("k\n") == "lm\n"
    terminal.leave()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_conversation_and_no_other_program(demo_model, tmp_path, number):
    # The shell shares the program's process group, as a script that starts it does.
    script = f'sh -c \'echo $$ >{tmp_path}/pid; exec "$@"\' - "$@"; exit $?'
    terminal = Terminal(tmp_path, demo_model, launcher=["sh", "-c", script, "-"])
    os.kill(int((tmp_path / "pid").read_text()), number)
    terminal.leave("", expect=128 + number)


def test_ctrl_c_during_an_echo_drops_the_line(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "-n", 2)
    terminal.signal_during_an_echo(signal.SIGINT)
    terminal.wait_for_prompt()
    assert terminal.type("a\n") == "bc\n"
    assert terminal.leave()["prompt_tokens"] == len("[user]a")


def test_sigterm_during_an_echo_ends_the_conversation(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model)
    terminal.signal_during_an_echo(signal.SIGTERM)
    terminal.leave("", expect=-signal.SIGTERM)


def test_ctrl_z_lends_the_terminal_to_the_shell_and_keeps_the_line(demo_model, tmp_path):
    # With -m the shell controls jobs. It continues the stopped program after each line that it reads.
    script = '"$@"; for turn in 1 2; do echo stopped >&2; read -r line; fg >/dev/null; done'
    terminal = Terminal(tmp_path, demo_model, "-n", 2, launcher=["sh", "-mc", script, "-"])
    for key, line in ("x", b"> x"), ("a", b"> xa"):
        terminal.press(key)
        terminal.wait_until(lambda _: terminal.screen)
        terminal.press(CTRL_Z)
        terminal.wait_until(lambda _: b"stopped" in terminal.screen)
        assert not terminal.is_editing() and b"\x1b[?2004l" in terminal.screen
        terminal.press("\n")
        terminal.wait_until(lambda _, line=line: terminal.screen.endswith(line))
        assert terminal.is_editing() and b"\x1b[?2004h" in terminal.screen
    assert terminal.type("\n") == "bc\n"
    assert terminal.leave()["prompt_tokens"] == len("[user]xa")


def test_a_broken_character_does_not_take_the_next_key_with_it(demo_model, tmp_path):
    terminal = Terminal(tmp_path, demo_model, "-n", 2)
    os.write(terminal.keyboard, b"\xe2\x82")
    assert terminal.type("éa\n") == "bc\n"
    assert terminal.leave()["prompt_tokens"] == len("[user]éa".encode())


def test_a_conversation_needs_a_template(demo_model):
    keyboard, other = os.openpty()
    assert "no chat template" in offload_run("-m", demo_model, stdin=other, expect=1).stderr
    assert "give a prompt" in offload_run("-m", demo_model, "--raw", stdin=other, expect=2).stderr
    os.close(keyboard)
    os.close(other)


def test_a_chat_that_cannot_start_names_the_cause(demo_model, tmp_path):
    """With stderr redirected, closing the line editor fails too, which must not hide the first failure."""
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = ("-m", demo_model, "--chat-template-file", tmp_path / "chat.jinja")
    keyboard, other = os.openpty()
    result = offload_run(*flags, stdin=other, under=restricted("eventfd"), expect=1)
    os.close(keyboard)
    os.close(other)
    assert "cannot start the chat: Too many open files" in result.stderr


def test_json_schema(demo_model, tmp_path):
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 8}}, "required": ["a"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    for flags in ("-j", json.dumps(schema)), ("-jf", tmp_path / "schema.json", "--ignore-eos"):
        result = offload_run("-m", demo_model, "--raw", "-p", "a", *flags)
        jsonschema.validate(json.loads(result.stdout), schema)
    for limit in ("-n", 6), ("-c", 7):
        assert "cut short" in offload_run("-m", demo_model, "--raw", "-p", "a", *flags, *limit, expect=1).stderr
    assert "not valid JSON" in offload_run("-m", demo_model, "-p", "a", "-j", "{", expect=2).stderr


@unsanitized
def test_constrained_sampling_allocates_nothing(demo_model):
    environment = os.environ | {"LD_PRELOAD": str(BUILD / "tests/drivers/libcount-allocations.so")}
    schema = json.dumps({"type": "array", "items": {"type": "string", "minLength": 300}, "minItems": 9})
    flags = ("-m", demo_model, "--raw", "-p", "a", "-j", schema, "--no-profile")
    results = [offload_run(*flags, "-n", n, env=environment, expect=1) for n in (3, 1500)]
    short, long = (int(result.stderr.rpartition("allocations: ")[2]) for result in results)
    # The answer is kept for the final check, in a buffer that doubles.
    assert long - short <= 6


def test_thinking_goes_to_stderr_within_its_budget(demo_model, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE + "{{ word }}<think>")
    chat = ("-m", demo_model, "-p", "a", "--temp", 0, "--chat-template-file", tmp_path / "chat.jinja")
    result = offload_run(*chat, "--reasoning-budget", 4, "-n", 4 + len("</think>") + 2)
    assert result.stdout == "?@\n" and "?@AB\n" in result.stderr
    ids = offload_run(*chat, "--reasoning", "off", "--chat-template-kwargs", '{"word": "W"}', "--tokenize").stdout
    assert bytes(map(int, ids.split())) == b"[user]aW<think>\n</think>\n\n"
