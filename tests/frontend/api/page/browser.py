"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.tools import require
from tests.waiting import wait_until

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1360, height=800, scheme="light"):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(url)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """The texts of the visible elements that match, read in one call since the page keeps changing."""
        shown = "[...document.querySelectorAll(arguments[0])].filter(each => each.checkVisibility())"
        return self.run(f"return {shown}.map(each => each.innerText)", selector)

    def sees(self, selector, *expected):
        """Waits until the elements that match `selector` have exactly the `expected` texts."""
        with contextlib.suppress(AssertionError):
            return wait_until(lambda: self.texts(selector) == list(expected))
        raise AssertionError(f"{selector} shows {self.texts(selector)}, not {list(expected)}")

    def press(self, *keys):
        """Presses the keys in whichever element has the focus."""
        self.driver.switch_to.active_element.send_keys(*keys)

    def double_click(self, selector):
        """Numbers the clicks itself. The driver's own double click becomes two single ones on a busy machine."""
        box = self.run("return arguments[0].getBoundingClientRect().toJSON()", self.find(selector))
        mouse = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left"}
        for count in 1, 2:
            for kind in "mousePressed", "mouseReleased":
                self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", mouse | {"type": kind, "clickCount": count})

    def send(self, message):
        wait_until(lambda: self.texts("#model") not in ([], [""]) and self.texts("#send"))
        self.find("#message").send_keys(message, Keys.ENTER)

    def console_errors(self):
        """Uncaught errors and breaches of the content security policy, since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):  # root cannot use the sandbox
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver"))) as driver:
        yield Browser(driver)
