import pytest

from tests.frontend.api.page.browser import chromium


@pytest.fixture(scope="package")
def one_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(one_browser):
    yield one_browser
    console_errors = one_browser.console_errors()
    one_browser.driver.get("about:blank")
    assert console_errors == []


@pytest.fixture
def page(site, browser):
    browser.open(f"http://127.0.0.1:{site.port}/")
    return browser
