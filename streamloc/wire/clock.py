"""Clock offset estimation. Feedback ignores old frames, so timestamps must be in the analyzer's clock."""

import time
from collections import deque

OFFSET_WINDOW_S = 5.0
MIN_OFFSET_S = 0.02  # a smaller offset is treated as network latency, and not applied


class AnalyzerClock:
    """Estimates the offset of the analyzer's clock as the maximum of the samples in the last `OFFSET_WINDOW_S`.

    Latency can only reduce a sample, so the largest one is the most accurate.
    """

    def __init__(self) -> None:
        self._offset_samples: deque[tuple[float, float]] = deque()  # (monotonic time, offset), by decreasing offset

    def add_sample(self, analyzer_s: float) -> None:
        """Record the Unix time `analyzer_s` of a message that has just arrived."""
        now, offset_s = time.monotonic(), analyzer_s - time.time()
        while self._offset_samples and self._offset_samples[-1][1] <= offset_s:
            self._offset_samples.pop()
        self._offset_samples.append((now, offset_s))
        while self._offset_samples[0][0] < now - OFFSET_WINDOW_S:
            self._offset_samples.popleft()

    def to_analyzer_time(self, local_s: float) -> float:
        """Convert the local Unix time `local_s` to the analyzer's clock. Requires at least one sample."""
        offset_s = self._offset_samples[0][1]
        return max(local_s + offset_s, 0) if abs(offset_s) > MIN_OFFSET_S else local_s
