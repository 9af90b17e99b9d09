"""The page's chat box."""

import re

import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from tests.frontend.images.pictures import SEEING, noise, saved
from tests.frontend.site import ADAPTING, MODEL, running_site
from tests.waiting import wait_until
from tokenyard.frontend.inputs.model import Model
from tokenyard.frontend.text.chat_template import ChatTemplate

HTML = '<script>document.title=1</script><img src=x onerror="document.title=1"> &amp; [link](javascript:1)'


def test_an_answer_streams_while_its_worker_shows_as_busy_and_ends_with_its_speed(page, site, worker):
    site.say("One two three 🌊 four")
    worker.pause_at = 2
    page.send("Count")
    page.sees(".answer .text", "One two")
    page.sees("#total-running", "1")
    worker.pause_at = None
    page.sees(".answer .text", "One two three 🌊 four")
    [figures] = wait_until(lambda: page.texts(".figures"))
    assert re.fullmatch(rf"{len(worker.script) + 1} tokens · [\d.]+ tokens/s · first after [\d,]+ ms", figures)


def test_a_conversation_is_remembered_until_a_new_one_starts(page, site):
    site.say("Noted.")
    page.send("First" + Keys.SHIFT + Keys.ENTER + Keys.NULL + "line")
    page.send("Second")
    page.sees(".question, .answer .text", "First\nline", "Noted.", "Second", "Noted.")
    assert re.search("First\nline.*Noted.*Second", site.prompt, re.DOTALL)
    page.find("#new-chat").click()
    page.send("Third")
    page.sees(".question, .answer .text", "Third", "Noted.")
    assert "First" not in site.prompt


def test_html_stays_text_in_a_message_an_answer_and_its_code(page, site):
    site.say(f"{HTML} **<i>a</i>** `<i>b</i>`\n```html\n{HTML}\n```\nDone", tokens_per_step=7)
    page.send(HTML)
    page.sees(".question, .answer .text > *", HTML, f"{HTML} <i>a</i> <i>b</i>", HTML, "Done")
    page.sees(".answer :is(strong, code, pre)", "<i>a</i>", "<i>b</i>", HTML)
    assert page.run("return document.querySelector('#transcript :is(script, img, i, a)')") is None
    assert page.driver.title == "Tokenyard"


def test_stars_in_formulas_code_and_paths_stay_and_those_around_words_are_bold(page, site):
    literal = ["a**2 + b**2", "(a+b)**2 - (a-b)**2", "x ** 2 + y ** 2", "π**2 + é**2", "f(**a, **b)", "f(**a,**b)"]
    literal += ["2**-1 + 3**-1", "src/**/a and lib/**/b", "**/a or b/**"]
    site.say("\n".join([*literal, "**One:** (**two**), a**2 **three**. 这是**重点**内容"]), tokens_per_step=7)
    page.send("Stars")
    page.sees(".answer .text", "\n".join([*literal, "One: (two), a**2 three. 这是重点内容"]))
    page.sees(".answer strong", "One:", "two", "three", "重点")


def test_text_stays_selected_while_more_of_it_streams(qwen, browser):
    thought, begun = "<think>\nTwo and two", " make four.\n</think>\n\nIt is **four"
    qwen.say(f"{thought}{begun}**, as `2 + 2` shows.\n```\n4\n```")
    [worker] = qwen.workers
    select = "const t = document.querySelector(arguments[0]).firstChild; getSelection().setBaseAndExtent(t, 0, t, 5)"
    worker.pause_at = len(qwen.tokenizer.encode(thought))
    browser.open(f"http://127.0.0.1:{qwen.port}/")
    browser.send("Add")
    browser.sees("details p", "Two and two")
    browser.run(select, "details p")
    worker.pause_at = len(qwen.tokenizer.encode(thought + begun))
    browser.sees("details p, .answer .text", "Two and two make four.", "It is **four")
    assert browser.run("return getSelection().toString()") == "Two a"
    browser.run(select, ".answer .text p")
    worker.pause_at = None
    browser.sees(".answer .text > *", "It is four, as 2 + 2 shows.", "4")
    assert browser.run("return getSelection().toString()") == "It is"


def test_a_double_click_sends_once_or_stops_once_and_an_unanswered_message_comes_back(page, site, worker):
    site.say("One two three")
    worker.pause_at = 1
    page.sees("#health", "Serving")
    page.find("#message").send_keys("Count")
    page.double_click("#send")
    page.sees(".answer .text", "One")
    worker.pause_at = None
    page.sees(".answer .text", "One two three")
    worker.pause_at = 0
    page.send("Again")
    wait_until(lambda: worker.runs)
    page.double_click("#stop")
    wait_until(lambda: page.texts(".figures")[1:] == ["Stopped"])
    assert (page.texts(".question"), page.find("#message").get_property("value")) == (["Count", "Again"], "Again")


def test_the_button_and_the_escape_key_stop_an_answer_and_free_its_worker(page, site, worker):
    site.say("One two three")
    worker.pause_at = 2
    for turns, stop in enumerate([page.find("#stop").click, lambda: page.press(Keys.ESCAPE)], start=1):
        page.send("Count")
        page.sees(".answer .text", *["One two"] * turns)
        stop()
        page.sees(".figures", *["Stopped"] * turns)
        wait_until(lambda: not worker.runs)
        assert page.driver.switch_to.active_element == page.find("#message")


def test_a_refusal_is_shown_and_hands_the_message_back(page, site, worker):
    worker.refusal = (f"Too busy for {HTML}", 1)
    page.send("Hi")
    page.sees(".answer .problem", f"Too busy for {HTML}")
    assert page.find("#message").get_property("value") == "Hi"
    worker.refusal = None
    site.say("Hello.")
    page.press(Keys.ENTER)
    page.sees(".answer .text", "Hello.")
    assert site.prompt.count("Hi") == 1


@pytest.mark.parametrize("width", [1360, 360])
def test_a_message_that_is_too_long_has_its_error_in_sight_and_in_the_pages_own_words(site, browser, width):
    browser.open(f"http://127.0.0.1:{site.port}/", width)
    browser.run("document.querySelector('#message').value = arguments[0]", "A long line\n" * 200)
    browser.send("")
    browser.sees(".problem", "The conversation is too long for this model. Shorten the message, or start a new chat.")
    middle = "const box = arguments[0].getBoundingClientRect(), x = box.x + box.width / 2, y = box.y + box.height / 2"
    problem = browser.find(".answer .problem")
    assert browser.run(f"{middle}; return document.elementFromPoint(x, y)", problem) == problem


def test_no_error_speaks_of_the_apis_fields_or_routes(model, browser):
    picky = ChatTemplate("{{ raise_exception('No greetings.') }}", "picky", {})
    with running_site(Model(**vars(model) | {"chat_template": picky})) as site:
        browser.open(f"http://127.0.0.1:{site.port}/")
        browser.send("Hi")
        loading = "No worker is ready for this model. Send the message again when one is."
        browser.sees(".answer .problem", loading)
        site.add_worker()
        browser.press(Keys.ENTER)
        browser.sees(".answer .problem", loading, "The model's chat template rejects the conversation: No greetings.")


def test_a_failure_in_mid_stream_is_shown_below_what_had_come(page, site, worker):
    site.say("One two three")
    worker.pause_at = 2
    page.send("Count")
    page.sees(".answer .text", "One two")
    site.fail(worker, "It broke.")
    page.sees(".answer > *", "One two", "It broke.")


def test_reasoning_is_shown_as_it_comes_and_folds_away_for_the_answer(qwen, browser):
    qwen.say("<think>\nTwo and <b>two</b>.\n</think>\n\nFour.")
    [worker] = qwen.workers
    worker.pause_at = len(qwen.tokenizer.encode("<think>\nTwo and <b>two</b>."))
    browser.open(f"http://127.0.0.1:{qwen.port}/")
    browser.send("Add")
    browser.sees("details p", "Two and <b>two</b>.")
    worker.pause_at = None
    browser.sees("details p, .answer .text", "Four.")
    browser.find("summary").send_keys(Keys.ENTER)
    browser.sees("details p, .answer .text", "Two and <b>two</b>.", "Four.")


def test_the_picker_offers_the_models_that_chat_and_chooses_among_them(model, browser):
    others = Model(**vars(model) | {"name": HTML}), Model(**vars(model) | {"name": "base", "chat_template": None})
    with running_site(model, *others) as site:
        site.add_worker(script=site.tokenizer.encode("First."))
        site.add_worker(script=site.tokenizer.encode("Second."), model=HTML)
        browser.open(f"http://127.0.0.1:{site.port}/")
        browser.sees("#health", "Serving 2 of 3 models")
        picker = Select(browser.find("#model"))
        assert [option.text for option in picker.options] == [MODEL, HTML]
        picker.select_by_index(1)
        browser.send("Hi")
        browser.sees(".answer .text", "Second.")


def test_the_picker_offers_adapters(empty_site, browser):
    worker = empty_site.add_worker(ADAPTING)
    empty_site.serve_adapters(sql="a1")
    empty_site.say("SELECT 1")
    browser.open(f"http://127.0.0.1:{empty_site.port}/")
    picker = Select(browser.find("#model"))
    wait_until(lambda: [option.text for option in picker.options] == [MODEL, "sql (adapter)"])
    picker.select_by_index(1)
    browser.send("Hi")
    browser.sees(".answer .text", "SELECT 1")
    assert worker.requests[-1].prompt.adapter == "a1"


def test_an_image_is_attached_removed_and_remembered(vision_model, browser, tmp_path):
    files = {name: saved(noise(80, 10, seed)) for seed, name in enumerate(["<i>kept.png", "removed.png"])}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "notes.txt").write_text("Not an image")
    with running_site(vision_model) as site:
        worker = site.add_worker(SEEING)
        site.say("Noise.")
        browser.open(f"http://127.0.0.1:{site.port}/")
        browser.sees("#attach", "Image")
        browser.find("#files").send_keys(str(tmp_path / "notes.txt"))
        browser.sees("#attach-problem", "notes.txt is not a PNG, JPEG, WebP or GIF image.")
        browser.find("#files").send_keys("\n".join(str(tmp_path / name) for name in files))
        browser.sees("#tray button", "", "")
        browser.find("#tray button:last-child").click()
        browser.send("What?")
        browser.send("Sure?")
        browser.sees(".question, .answer .text, #tray button", "What?", "Noise.", "Sure?", "Noise.")
        assert [image.data for image in worker.requests[-1].prompt.images] == [files["<i>kept.png"]]
        assert browser.run("return document.querySelector('.question img').naturalWidth") == 80
