"""Threads that work ahead of a loop, whose results still come in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Self, TypeVar

import torch

_Result = TypeVar("_Result")


class Worker:
    """A thread that does jobs in turn. Leaving its `with` block drops those not yet begun.

    Args:
        threaded: False does each job at once, in the caller's thread.
        torch_threads: How many threads torch may use for a job; by default the caller's number.
    """

    def __init__(self, threaded: bool = True, torch_threads: int | None = None) -> None:
        self._callers_threads = torch.get_num_threads()
        threads = (torch_threads or self._callers_threads,)
        self._pool = ThreadPoolExecutor(1, "ringvox", _use_threads, threads) if threaded else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            torch.set_num_threads(self._callers_threads)  # which is also each new thread's number

    def submit(self, job: Callable[..., _Result], *args: Any) -> Future[_Result]:
        """Queue `job(*args)`. The future's `result()` returns its value, or raises its error."""
        if self._pool is not None:
            return self._pool.submit(copy_context().run, job, *args)
        done = Future[_Result]()
        try:
            done.set_result(job(*args))
        except Exception as error:
            done.set_exception(error)
        return done


def ahead(items: Iterable[_Result], count: int) -> Iterator[_Result]:
    """Yield items in order, having already drawn the next `count`, which starts their jobs."""
    drawn = deque[_Result]()
    try:
        for item in items:
            drawn.append(item)
            if len(drawn) > count:
                yield drawn.popleft()
    except Exception:
        yield from drawn  # their work is not lost to a later item's fault
        raise
    yield from drawn


def has_spare_cores() -> bool:
    """Tell whether more threads would help, which they would not if torch is kept to one."""
    return torch.get_num_threads() > 1


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(count)
