"""Report when the analyzer is compiling kernels, since that can delay frames."""

import logging
import math
import time

from numba.core.event import Event, Listener

MAX_COMPILE_GAP_S = 2.0  # compilations closer together than this are reported as one

log = logging.getLogger(__name__)


class CompileListener(Listener):  # type: ignore[misc]
    """Listens for `numba:compile`, which numba does not emit when it loads a kernel from the disk cache."""

    def __init__(self) -> None:
        self._depth, self._ended_s = 0, -math.inf

    @property
    def is_compiling(self) -> bool:
        return self._depth > 0 or time.monotonic() - self._ended_s < MAX_COMPILE_GAP_S

    def on_start(self, event: Event) -> None:
        if not self.is_compiling:
            log.info("compiling for this computer, the first time only: any frames that need it wait at their sender")
        self._depth += 1

    def on_end(self, event: Event) -> None:
        self._depth, self._ended_s = max(self._depth - 1, 0), time.monotonic()
