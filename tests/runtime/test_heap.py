import sys
import threading

from runback.runtime.base import heap


class Rare:
    pass


def test_only_instances_of_exactly_that_class_are_found():
    one, _ = Rare(), type("Rarer", (Rare,), {})()
    assert heap.instances_of(Rare) == [one]


def test_a_search_does_not_break_a_tuple_that_another_thread_is_building():
    failures, is_over = [], threading.Event()

    def build():
        try:
            while not is_over.is_set():
                tuple(number for number in range(50))
        except SystemError as error:
            failures.append(error)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=build)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(10):
            heap.instances_of(Rare)
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert failures == []
