"""Headless Chromium, driven through its DevTools pipe. It can reach only loopback."""

import base64
import json
import shutil
import subprocess
import time

FLAGS = [
    "--headless",
    "--no-sandbox",  # which root cannot have; the only page is our own
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]
PROGRAM = shutil.which("chromium") or shutil.which("google-chrome")


class Browser:
    def __init__(self, profile, width=1280, height=760):
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", PROGRAM, *FLAGS]
        self.process = subprocess.Popen(
            [*command, f"--user-data-dir={profile}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.pending, self.calls, self.session, self.events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        self.call("Network.enable")
        self.call("Page.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(width, height)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate()

    def receive(self):
        while b"\0" not in self.pending:
            more = self.process.stdout.read1()
            assert more, "Chromium has gone"
            self.pending += more
        message, self.pending = self.pending.split(b"\0", 1)
        return json.loads(message)

    def send(self, request):
        self.process.stdin.write(json.dumps(request | self.session).encode() + b"\0")
        self.process.stdin.flush()

    def call(self, method, **parameters):
        self.calls += 1
        self.send({"id": self.calls, "method": method, "params": parameters})
        while (message := self.receive()).get("id") != self.calls:
            self.events.append(message)
            if message.get("method") == "Page.javascriptDialogOpening":
                # A dialog blocks the page until it is answered. No call waits for the id 0.
                self.send({"id": 0, "method": "Page.handleJavaScriptDialog", "params": {"accept": True}})
        assert "result" in message, message
        return message["result"]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def load(self, url=None):
        """Opens the address, or reloads the page, and waits until its scripts have run."""
        loads = len(self.seen("Page.loadEventFired"))
        if url:
            self.call("Page.navigate", url=url)
        else:
            self.call("Page.reload")
        while len(self.seen("Page.loadEventFired")) == loads:
            self.call("Page.enable")  # any call collects the events that came before its answer
            time.sleep(0.02)

    def resize(self, width, height, phone=False):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=phone)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(element => element.textContent)")

    def is_visible(self, selector):
        return self.evaluate(f"document.querySelector({selector!r})?.checkVisibility()")

    def click(self, selector):
        """Clicks with the mouse, so the element must be visible and not covered."""
        assert self.is_visible(selector), selector
        box = self.evaluate(f"""{{
          const element = document.querySelector({selector!r});
          element.scrollIntoView({{block: "nearest"}});
          element.getBoundingClientRect().toJSON();
        }}""")
        centre = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **centre)

    def fill(self, selector, value):
        self.evaluate(f"""{{
          const field = document.querySelector({selector!r});
          field.value = {json.dumps(value)};
          field.dispatchEvent(new Event("change"));
        }}""")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r})?.textContent")

    def type(self, selector, text):
        """Ends with Enter."""
        self.evaluate(f"document.querySelector({selector!r}).focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", windowsVirtualKeyCode=13)

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]
