"""The page at /, in headless Chromium."""

import json

import pytest
import scripted_model
from browser import PROGRAM, Browser
from server_support import Server, user, wait_until

pytestmark = [
    pytest.mark.reference,
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAM, reason="Chromium is not installed"),
]

MARKUP = "".join(scripted_model.SCRIPTS["markup"])
CODE = "print('" + "wide " * 40 + "')"
REPLY = ["**Bold**", " words\n\n```python\n", CODE, "\n```"]
LAST_REPLY = ".assistant:last-child"
CELL_COLOURS = """{
  const map = document.getElementById("map"), pen = map.getContext("2d");
  const colour = cell => pen.getImageData(cell % 8 * map.width / 8, (cell >> 3) * map.height / 2, 1, 1).data.join();
  [...Array(16).keys()].map(colour)
}"""
FILL_STORAGE = """
  for (let size = 1 << 22, key = 0; size >= 1; key++)
    try { localStorage.setItem(key, "x".repeat(size)); } catch { size >>= 1; }
"""


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """No test may end with an uncaught error, or with a breach of the Content-Security-Policy."""
    chromium.resize(1280, 760)
    chromium.call("Log.enable")
    chromium.events.clear()
    yield chromium
    chromium.load("about:blank")
    assert not chromium.seen("Runtime.exceptionThrown")
    assert not [event for event in chromium.seen("Log.entryAdded") if event["entry"]["source"] == "security"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, scripted_model.write(folder / "m.gguf", {"reply": REPLY}), "--temp", 0, "-c", 512) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """The browser on the shared server's page, with nothing stored."""
    browser.call("Storage.clearDataForOrigin", origin=server.url, storageTypes="local_storage")
    open_page(browser, server)
    return browser


def open_page(browser, server):
    browser.load(server.url)
    wait_until(lambda: browser.is_visible("#model"))


def wait_for_reply(browser):
    wait_until(lambda: browser.text("#send") == "Send")


def ask(browser, text):
    browser.type("#message", text)
    wait_for_reply(browser)


def last_request(browser):
    requests = [event["request"] for event in browser.seen("Network.requestWillBeSent")]
    return json.loads([request for request in requests if request["method"] == "POST"][-1]["postData"])


def change_settings(browser, **values):
    browser.click("#show-settings")
    for name, value in values.items():
        browser.fill(f"[name={name}]", value)
    browser.click("#close-settings")


def test_key_figures_and_map(browser, tmp_path):
    script = ["<think>\n<i>Hm</i>", "\n</think>\n\n", *scripted_model.SCRIPTS["markup"]]
    model = scripted_model.write(tmp_path / "scripted.gguf", {"markup": script})
    with Server(tmp_path, model, "--cache-slots", 5, "--temp", 0, "--api-key", "secret", "-c", 512) as server:

        def status():
            return server.json("/status", headers={"x-api-key": "secret"})

        browser.load(server.url)
        wait_until(lambda: browser.text("#state") == "needs the key")
        browser.type("#key", "secret")
        for turn in (1, 2):
            ask(browser, "<u>Hi</u>")
            assert browser.text(f"{LAST_REPLY} .text") == MARKUP
            assert status()["requests_total"] == turn
        assert status()["cached_tokens_total"] == len("<user\n<u>Hi</u>>\n<assistant\n") + len(script)
        assert "<i>Hm</i>" in browser.text("details")
        assert browser.evaluate("document.title") == "offload" and not browser.texts(":is(#log, nav) :is(img, b, i, u)")
        assert "secret" not in browser.evaluate("JSON.stringify(localStorage)")

        wait_until(lambda: browser.text("#in-ram") == "5" and browser.text("#decode") != "–")
        assert float(browser.text("#decode")) > 0
        assert browser.text("#hits").endswith("%") and browser.text("#disk").endswith("MB/s")
        wait_until(lambda: len(set(zip(status()["tiers"], browser.evaluate(CELL_COLOURS), strict=True))) == 2)
        assert len(set(browser.evaluate(CELL_COLOURS))) == 2

        ask(browser, "x" * 600)
        assert "maximum context length is 512" in browser.text(".error")
        assert browser.texts(".user .text")[-1] == "x" * 600
        asked = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
        assert all(url.startswith((server.url, "data:")) for url in asked)


def test_chats_survive_a_reload_until_deleted(page):
    ask(page, "first")
    page.click("#new-chat")
    ask(page, "second")
    page.load()
    assert page.texts("#history .title") == ["second", "first"]
    assert page.texts(".user .text") == ["second"] and page.text(".text strong") == "Bold"
    page.click("#history li:last-child .title")
    assert page.texts(".user .text") == ["first"]
    page.click("#history .current .delete")
    assert not page.texts("#log article")
    page.load()
    assert page.texts("#history .title") == ["second"]


def test_copy_edit_and_regenerate(page, server):
    ask(page, "one")
    ask(page, "two")
    page.call("Browser.grantPermissions", permissions=["clipboardReadWrite"])
    for selector, expected in ((".code .copy", CODE), (".assistant .actions .copy", "".join(REPLY))):
        page.click(selector)
        assert page.evaluate("navigator.clipboard.readText()") == expected

    page.click(".assistant .edit")
    page.fill(".editor", "*mine*")
    page.click(".save")
    page.click(".regenerate")
    wait_for_reply(page)
    assert [message["content"] for message in last_request(page)["messages"]] == ["one", "*mine*", "two"]

    page.click(".user .edit")
    page.fill(".editor", "three")
    page.click(".save")
    wait_for_reply(page)
    assert last_request(page)["messages"] == [user("three")] and len(page.texts("#log article")) == 2

    # An attempt that fails leaves the reply that it was to replace.
    change_settings(page, system="x" * 600)
    page.click(".regenerate")
    wait_for_reply(page)
    assert "maximum context length" in page.text(".error") and page.text(".text strong") == "Bold"


def test_settings_and_context_meter(page, server):
    change_settings(page, system="Be brief.", temperature="0", top_k="7", max_tokens="2", enable_thinking="false")
    page.load()
    ask(page, "Hi")
    request = last_request(page)
    assert request["messages"] == [{"role": "system", "content": "Be brief."}, user("Hi")]
    assert [request[name] for name in ("temperature", "top_k", "enable_thinking")] == [0, 7, False]
    assert "top_p" not in request and "cut at the token limit" in page.text(".note")
    used = server.json("/v1/chat/completions", request | {"stream": False})["usage"]["total_tokens"]
    wait_until(lambda: page.text("#context-text") == f"Context: {used} of 512 tokens")


def test_progress_and_a_reply_that_is_interrupted(browser, tmp_path):
    model = scripted_model.write(tmp_path / "endless.gguf", {"endless": [" and on"]})
    with Server(tmp_path, model, "--temp", 0, "-c", 100000, "-b", 64) as server:
        open_page(browser, server)
        browser.evaluate("""{
          const label = document.getElementById("progress-text");
          window.shown = [];
          new MutationObserver(() => shown.push(label.textContent)).observe(label, {childList: true});
        }""")
        browser.type("#message", "x" * 3000)
        wait_until(lambda: "and on" in browser.text(f"{LAST_REPLY} .text"))
        assert any("of 3,019 tokens" in text for text in browser.evaluate("shown"))
        assert not browser.is_visible("#progress")
        browser.click("#send")
        wait_for_reply(browser)
        assert "stopped" in browser.text(".note")

        browser.type("#message", "again")
        seen = wait_until(lambda: browser.text(f"{LAST_REPLY} .text"))
        browser.load()
        assert browser.text(f"{LAST_REPLY} .text").startswith(seen) and len(browser.texts(".note, .error")) == 2


def test_the_time_left_is_estimated_from_the_tokens_that_were_computed(page):
    # A real prompt of this size is read too quickly to leave any time, so the report is given by hand.
    page.evaluate("""import("./page/progress.js").then(progress =>
      progress.showProgress({total: 3000, cache: 500, processed: 1000, time_ms: 300000}))""")
    wait_until(lambda: page.text("#progress-text") == "Prompt: 1,000 of 3,000 tokens, about 20 min left")


def test_the_picker_chooses_the_model(browser, tmp_path):
    first = scripted_model.write(tmp_path / "first.gguf", {"reply": ["From", " the first."]})
    second = scripted_model.write(tmp_path / "second.gguf", {"reply": ["From", " the second."]})
    with Server(tmp_path, first, "--add-model", f"other={second}", "--temp", 0, "-c", 512) as server:
        open_page(browser, server)
        assert browser.texts("#model option") == [model["id"] for model in server.json("/v1/models")["data"]]
        ask(browser, "Hi")
        browser.fill("#model", "other")
        ask(browser, "Again")
        assert browser.texts(".assistant .text") == ["From the first.", "From the second."]
        browser.load()
        wait_until(lambda: browser.evaluate("document.getElementById('model').value") == "other")


def test_full_storage_warns_and_recovers(page, tmp_path):
    ask(page, "old " * 80)
    page.evaluate(FILL_STORAGE)
    page.click("#new-chat")
    ask(page, "new")
    assert page.is_visible("#unsaved") and len(page.texts("#history li")) == 2

    page.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    page.click("#download-unsaved")
    wait_until((tmp_path / "offload-chats.json").exists)
    newest = json.loads(wait_until((tmp_path / "offload-chats.json").read_text))[0]
    assert [message["content"] for message in newest["messages"]] == ["new", "".join(REPLY)]

    page.click("#history li:last-child .delete")
    assert not page.is_visible("#unsaved")
    page.load()
    assert page.texts(".user .text") == ["new"]


def test_disabled_storage_warns(server, tmp_path):
    (tmp_path / "Default").mkdir()
    block_site_data = {"profile": {"default_content_setting_values": {"cookies": 2}}}
    (tmp_path / "Default" / "Preferences").write_text(json.dumps(block_site_data))
    with Browser(tmp_path) as browser:
        open_page(browser, server)
        ask(browser, "Hi")
        assert browser.is_visible("#unsaved") and browser.text(".text strong") == "Bold"
        browser.click("#new-chat")
        browser.click("#history .title")
        assert browser.texts(".user .text") == ["Hi"]
        browser.load()
        assert [event["type"] for event in browser.seen("Page.javascriptDialogOpening")] == ["beforeunload"]


def test_a_chat_that_another_tab_changed_is_not_overwritten(page):
    ask(page, "mine")
    # A tab gets no event for its own writes, so this is a change whose event has not arrived yet.
    page.evaluate("""import("./page/chats.js").then(({listChats, saveChat}) => {
      const [chat] = listChats();
      chat.messages[0].content = "theirs";
      saveChat(chat);
    })""")
    ask(page, "more")
    assert page.texts("#history .title") == ["mine", "theirs"]


def test_a_phone_shows_one_panel_and_does_not_scroll_sideways(page):
    page.resize(360, 700, phone=True)
    ask(page, "long" * 60)
    for button, panel in (("#show-history", "nav"), ("#show-status", "aside"), ("#show-status", "main")):
        page.click(button)
        assert [name for name in ("nav", "main", "aside") if page.is_visible(name)] == [panel]
        assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [
            360,
            700,
        ]
    assert page.evaluate("document.getElementById('log').scrollWidth") <= 360
