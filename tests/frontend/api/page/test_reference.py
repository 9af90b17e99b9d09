"""The API reference at /docs."""

from selenium.webdriver.common.keys import Keys

from tests.frontend.api.page.test_fleet import proxy
from tests.frontend.site import running_site
from tests.waiting import wait_until
from tokenyard.frontend.settings import Access

CHAT = ".opblock:has([data-path='/v1/chat/completions'])"


def click(browser, selector):
    wait_until(lambda: browser.texts(selector))
    browser.find(selector).click()


def test_it_opens_with_no_key_takes_one_and_sends_a_request_under_a_proxys_prefix(model, browser):
    with running_site(model, access=Access(api_keys=["sesame"])) as site, proxy(site, "/team/llm") as server:
        site.add_worker()
        site.say("Come in.")
        root = f"http://127.0.0.1:{server.server_port}/team/llm/"
        browser.open(f"{root}docs")
        browser.sees(".opblock-summary-path", *site.get("/openapi.json").json["paths"])
        click(browser, f"{CHAT} .opblock-summary-control")
        click(browser, f"{CHAT} .execute")
        browser.sees(".live-responses-table tbody .response-col_status", "401")
        click(browser, ".btn.authorize")
        browser.find(".auth-container input").send_keys("sesame", Keys.ENTER)
        click(browser, ".btn-done")
        click(browser, f"{CHAT} .execute")
        browser.sees(".live-responses-table tbody .response-col_status", "200")
        assert '"content": "Come in."' in browser.texts(".live-responses-table")[0]
        loaded = browser.run("return performance.getEntriesByType('resource').map(each => each.name)")
        assert [url for url in loaded if not url.startswith(root)] == []


def test_the_page_links_to_it(page):
    click(page, ".masthead a")
    wait_until(lambda: page.texts(CHAT))
