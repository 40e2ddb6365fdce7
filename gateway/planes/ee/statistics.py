"""Counts and recent durations of each method, for `telemetry`."""

import time
from collections import Counter, defaultdict, deque

from gateway.planes.ee.wire import MethodStatistics

_RECENT_CALLS = 1024


class Statistics:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._calls: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._recent: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_CALLS)
        )

    def record(self, method: str, seconds: float, *, failed: bool) -> None:
        self._calls[method] += 1
        self._errors[method] += failed
        self._recent[method].append(round(seconds * 1000, 3))

    def uptime_ms(self) -> int:
        return int((time.monotonic() - self._started) * 1000)

    def by_method(self) -> dict[str, MethodStatistics]:
        summary = {}
        for method, recent in self._recent.items():
            times = sorted(recent)
            p50, p99 = times[len(times) // 2], times[len(times) * 99 // 100]
            summary[method] = MethodStatistics(self._calls[method], self._errors[method], p50, p99)
        return summary
