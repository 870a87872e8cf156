"""A function on a thread of its own, with a deadline."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

Result = TypeVar("Result")
# Is told of a job that has missed its deadline: its name, and the seconds that it had.
Late = Callable[[str, float], None]

DEADLINE_SECONDS = 60.0


class Job(Generic[Result]):
    """A thread cannot be stopped. So one that is late is left behind, and holds up neither its successor nor exit."""

    def __init__(self, name: str, function: Callable[[], Result], missed: int = 0) -> None:
        """missed: the deadlines that its forerunners have missed in a row. Each doubles this one's."""
        self.future: Future[Result] = Future()
        self.seconds, self._started = DEADLINE_SECONDS * 2**missed, time.monotonic()
        threading.Thread(target=self._run, args=(function,), name=f"ep-{name}", daemon=True).start()

    @property
    def overdue(self) -> bool:
        return not self.future.done() and time.monotonic() - self._started > self.seconds

    def _run(self, function: Callable[[], Result]) -> None:
        try:
            self.future.set_result(function())
        except Exception as error:
            self.future.set_exception(error)
