from tokenyard.worker.kv_transfer.shared_clock import SharedClock


def test_loads_that_overlap_share_the_time_and_idleness_is_charged_to_none():
    now_s = 0
    clock = SharedClock(lambda: now_s)
    now_s = 100
    with clock.timing() as long:
        now_s += 1
        with clock.timing() as short:
            now_s += 4
            assert short() == 2
        now_s += 1
        assert long() == 1 + 2 + 1
