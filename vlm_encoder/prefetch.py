"""An ordered, bounded map over threads. Pillow and tokenizers release the GIL, so threads decode in parallel."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

THREAD_COUNT = min(os.process_cpu_count() or 1, 16)


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int = 4 * THREAD_COUNT
) -> Iterator[Result]:
    """Yield `map(function, items)`, computed at most `prefetch_count` items ahead of the consumer."""
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        yield from executor.map(function, items, buffersize=prefetch_count)


def iter_in_background[Item](iterator: Iterator[Item], prefetch_count: int = 2) -> Generator[Item]:
    """Advance `iterator` on another thread, at most `prefetch_count` items ahead of the consumer."""
    with ThreadPoolExecutor(1) as executor:
        for items in executor.map(lambda _: list(islice(iterator, 1)), count(), buffersize=prefetch_count):
            if not items:
                return
            yield items[0]
