from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.core.grants import Grant


class Headcount(Counter[Grant]):
    """How many connections each grant has. One with none is not in it."""

    @contextmanager
    def counting(self, grant: Grant) -> Iterator[None]:
        self[grant] += 1
        try:
            yield
        finally:
            self[grant] -= 1
            if not self[grant]:
                del self[grant]
