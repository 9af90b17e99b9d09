"""The page's view of the fleet, and how it is served."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium.common.exceptions import JavascriptException
from selenium.webdriver.common.keys import Keys

from tests.frontend import site as site_module
from tests.frontend.site import MODEL, running_site
from tokenyard.frontend.settings import Access
from tokenyard.protocol.routing import Occupancy

HTML = '<img src=x onerror="document.title=1"><b>bold</b>'


def test_workers_come_change_and_go_without_a_reload(page, site, worker):
    page.sees("#health", "Serving")
    page.sees(".worker code", "w0")
    second = site.add_worker(role="decode", simulated=True)
    page.sees(".worker th", "w1\ndecode · localhost", "w0\nprefill + decode · localhost")
    page.sees(".pool header .pill", "simulated")
    second.draining = True
    page.sees(".worker .pill", "draining", "ready")
    page.sees("#total-ready", "1 of 2")
    site.kill(worker)
    site.kill(second)
    page.sees("#health", "No worker is ready")
    page.sees(".pool .empty", "No worker is up for this model.")


def test_each_workers_load_and_cache_are_shown(page, monkeypatch):
    load = Occupancy(3, 1200, blocks_total=1000, blocks_in_use=250, blocks_fetched=7, blocks_cached=500)
    monkeypatch.setattr(site_module, "Occupancy", lambda **_: load)
    page.sees(".worker td", "ready", "3", "1,200", "25% in use · 50% cached · 7 fetched")
    page.sees(".totals dt + dd", "1 of 1", "3", "1,200", "25%")
    assert page.run("return [...document.querySelectorAll('.bar span')].map(s => s.style.width)") == ["25%", "50%"]


def test_a_name_with_html_in_it_stays_text(page, site):
    site.add_worker(model=HTML)
    page.sees(".pool h2", MODEL, HTML)
    assert page.texts("main img, main b") == []


def test_the_browser_is_told_to_parse_no_string_as_html_and_all_it_loads_is_the_servers(page, site):
    page.sees("#health", "Serving")
    loaded = page.run("return performance.getEntriesByType('resource').map(each => each.name)")
    assert {url.split("/")[2] for url in loaded} == {f"127.0.0.1:{site.port}"}
    assert "default-src 'none'" in site.get("/").headers["content-security-policy"]
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.run("document.body.innerHTML = '<b></b>'")
    assert page.console_errors()


def test_the_key_is_asked_for_until_it_is_right_and_lasts_until_it_is_forgotten(model, browser):
    with running_site(model, access=Access(api_keys=["sesame"])) as site:
        site.add_worker()
        site.say("Come in.")
        browser.open(f"http://127.0.0.1:{site.port}/")
        browser.sees("dialog h2", "This server needs an API key")
        assert browser.texts(".worker, #key-refused") == []
        browser.press("barley", Keys.ENTER)
        browser.sees("#key-refused", "The server did not accept that key.")
        browser.press(" sesame ", Keys.ENTER)
        browser.sees(".worker code", "w0")
        browser.driver.refresh()
        browser.send("Hi")
        browser.sees(".answer .text", "Come in.")
        browser.find("#forget-key").click()
        browser.sees("dialog h2", "This server needs an API key")


@contextlib.contextmanager
def proxy(site, prefix):
    """Serves the site under a path, until its `is_down` is set."""

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            if server.is_down or not self.path.startswith(prefix):
                return self.send_error(502)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = site_module.read(site.send(self.command, self.path.removeprefix(prefix), body, self.headers))
            self.send_response(reply.status)
            for name in reply.headers.keys() & {"content-type", "content-security-policy"}:
                self.send_header(name, reply.headers[name])
            self.end_headers()
            return self.wfile.write(reply.text.encode())

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.is_down = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_the_page_works_under_a_proxys_prefix_and_says_when_the_server_is_away(site, browser):
    site.say("Hello.")
    with proxy(site, "/team/llm") as server:
        browser.open(f"http://127.0.0.1:{server.server_port}/team/llm/")
        browser.send("Hi")
        browser.sees(".answer .text", "Hello.")
        server.is_down = True
        browser.sees("#health", "Unreachable")
        assert "502" in browser.texts("#fleet-problem")[0]
        server.is_down = False
        browser.sees("#health", "Serving")
        assert browser.texts("#fleet-problem") == []


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (1024, "light")])
def test_the_page_fits_the_screen_and_follows_the_colour_scheme(site, browser, width, scheme):
    site.add_worker(model="long" * 30)
    site.say("wide" * 50 + "\n```\n" + "code " * 50)
    browser.open(f"http://127.0.0.1:{site.port}/", width, scheme=scheme)
    browser.send("x" * 100)
    browser.sees("#stop, .answer[aria-busy]")
    browser.sees("#total-ready", "2 of 2")
    overflowing = (
        "[...document.querySelectorAll('html, #fleet, #transcript')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    assert browser.run(f"return {overflowing}.map(each => each.id)") == []
    red = int(browser.run("return getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))
    assert (red < 128) == (scheme == "dark")
