"""Keep a server busy, as its users would."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any


@contextmanager
def in_the_background(request: Callable[[int], Any]) -> Iterator[list[Any]]:
    """Call it with 0, 1, 2 and so on while the block runs. Yields the list of its results, which grows."""
    stop, results = threading.Event(), []

    def send() -> None:
        for number in takewhile(lambda _: not stop.is_set(), count()):
            results.append(request(number))

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield results
        finally:
            stop.set()
        sending.result()
