"""Reads the next layers' weights while the caller takes this one's."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

LAYERS_READ_AHEAD = 8

Result = TypeVar("Result")


def read_ahead(reads: Iterable[Callable[[], Result]]) -> Generator[Result, None, None]:
    """Their results, in order. Verifying, importing or uploading one weight runs mostly on one core."""
    with ThreadPoolExecutor(LAYERS_READ_AHEAD) as threads:
        pending = deque[Future[Result]]()
        for read in reads:
            pending.append(threads.submit(read))
            if len(pending) == LAYERS_READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
