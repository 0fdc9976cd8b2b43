"""Calls that may wait without end for another process, and that Ctrl-C must still leave."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Job = tuple["Future[Any]", Callable[..., Any], tuple[Any, ...]]


def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
    for future, function, arguments in iter(jobs.get, None):
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
        del future, function, arguments


class Worker:
    """A thread that makes calls in order. Python does not wait for it at exit, as for a pool's."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        threading.Thread(target=_serve, args=[self._jobs], name="hetr", daemon=True).start()
        # At exit it may still have a group to leave.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """If this is interrupted, the call still takes place, and later ones wait for it."""
        future: Future[T] = Future()
        self._last = future
        self._jobs.put((future, function, arguments))
        result = future.result()
        self._last = None
        return result

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()
