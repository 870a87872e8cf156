"""Run a function on a thread of its own, with a deadline."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

Result = TypeVar("Result")
# Is told of a job that has missed its deadline: its name, and the seconds that it had.
Late = Callable[[str, float], None]

DEADLINE_SECONDS = 60.0
# So that a deadline stays under the half hour for which gloo waits for a rank.
_MOST_DOUBLINGS = 4


def deadline(missed: int) -> float:
    """The seconds that a job has. They double with each deadline in a row that jobs of its kind have missed."""
    return DEADLINE_SECONDS * 2 ** min(missed, _MOST_DOUBLINGS)


class Job(Generic[Result]):
    """A function that is running on its own thread.

    A thread cannot be stopped, so a late one is abandoned. It holds up neither the next job nor the process's exit.
    """

    def __init__(self, name: str, function: Callable[[], Result], missed: int = 0) -> None:
        self.future: Future[Result] = Future()
        self.seconds, self._started = deadline(missed), time.monotonic()
        threading.Thread(target=self._run, args=(function,), name=f"ep-{name}", daemon=True).start()

    @property
    def overdue(self) -> bool:
        return not self.future.done() and time.monotonic() - self._started > self.seconds

    def _run(self, function: Callable[[], Result]) -> None:
        try:
            self.future.set_result(function())
        except Exception as error:
            self.future.set_exception(error)
