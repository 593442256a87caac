"""The page at /, in headless Chromium."""

import pytest
import scripted_model
from browser import PROGRAM, Browser
from server_support import Server, wait_until

pytestmark = [
    pytest.mark.reference,
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAM, reason="Chromium is not installed"),
]

MARKUP = "".join(scripted_model.SCRIPTS["markup"])
CELL_COLOURS = """{
  const map = document.getElementById("map"), pen = map.getContext("2d");
  const colour = cell => pen.getImageData(cell % 8 * map.width / 8, (cell >> 3) * map.height / 2, 1, 1).data.join();
  [...Array(16).keys()].map(colour)
}"""


def test_chat_figures_and_map(tmp_path):
    script = ["<think>\n<i>Hm</i>", "\n</think>\n\n", *scripted_model.SCRIPTS["markup"]]
    model = scripted_model.write(tmp_path / "scripted.gguf", {"markup": script})
    flags = ("--cache-slots", 5, "--temp", 0, "--api-key", "secret", "-c", 512)
    with Server(tmp_path, model, *flags) as server, Browser(tmp_path / "profile") as browser:

        def status():
            return server.json("/status", headers={"x-api-key": "secret"})

        browser.call("Page.navigate", url=server.url)
        wait_until(lambda: browser.text("#state") == "needs the key")
        browser.type("#key", "secret")
        for turn in (1, 2):
            browser.type("#message", "<u>Hi</u>")
            wait_until(
                lambda: browser.text(".assistant:last-child .text") == MARKUP and browser.text("#send") == "Send"
            )
            assert status()["requests_total"] == turn
        assert status()["cached_tokens_total"] == len("<user\n<u>Hi</u>>\n<assistant\n") + len(script)
        assert "<i>Hm</i>" in browser.text("details")
        assert browser.evaluate("[document.title, document.querySelector('#log :is(img, b, i, u)')]") == [
            "offload",
            None,
        ]

        wait_until(lambda: browser.text("#in-ram") == "5" and browser.text("#disk").endswith("MB/s"))
        assert float(browser.text("#decode")) > 0 and browser.text("#hits").endswith("%")
        wait_until(lambda: len(set(zip(status()["tiers"], browser.evaluate(CELL_COLOURS), strict=True))) == 2)
        assert len(set(browser.evaluate(CELL_COLOURS))) == 2

        browser.type("#message", "x" * 600)
        assert "maximum context length is 512" in wait_until(lambda: browser.text(".error"))
        assert not browser.seen("Runtime.exceptionThrown")
        asked = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
        assert all(url.startswith((server.url, "data:")) for url in asked)
