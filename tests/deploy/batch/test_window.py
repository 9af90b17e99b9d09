"""How many of a batch's requests are open at once."""

from tokenyard.deploy.batch.window import Window


def test_a_full_server_gets_no_more_than_it_holds_until_its_wait_has_passed():
    window = Window(capacity=30)
    assert window.size(0) == 30
    window.turned_away(still_open=5, retry_after_s=2, now_s=0)
    assert [window.size(now_s) for now_s in (1.9, 2.5, 3, 3.5, 1e6)] == [5, 10, 20, 30, 30]


def test_a_server_that_takes_nothing_is_left_alone_and_then_tried_with_one_request():
    window = Window(capacity=30)
    window.turned_away(still_open=0, retry_after_s=2, now_s=0)
    assert [window.size(now_s) for now_s in (1.9, 2, 2.5)] == [0, 1, 2]
