"""Count refused senders, messages and requests, log them at a limited rate, and keep the senders' for the page."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, replace

LOG_INTERVAL_S = 10.0  # per reason, since a refused sender retries continually
REPEAT_INTERVAL_S = 10.0  # a refusal within this time of an equal one is a retry
MAX_MESSAGE_LENGTH = 500  # a message may quote a sender's text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SenderRefusal:
    microscope: str | None  # None if the sender is local or has no valid key
    run_name: str | None  # None if it was refused before it named a run
    message: str
    first_time_s: float  # Unix time
    last_time_s: float


class RefusalCounter:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._next_log_s: dict[str, float] = {}
        self._sender_refusals: dict[tuple[str | None, str], SenderRefusal] = {}  # the latest, by microscope and reason
        self._lock = threading.Lock()

    def record(self, reason: str, message: str) -> None:
        """`reason` is a metric label from a fixed set."""
        with self._lock:
            self._counts[reason] += 1
            if (now := time.monotonic()) < self._next_log_s.get(reason, 0):
                return
            self._next_log_s[reason] = now + LOG_INTERVAL_S
        log.warning("%s", message)

    def record_sender(
        self, reason: str, message: str, microscope: str | None = None, run_name: str | None = None
    ) -> None:
        """Like `record`, and also keep the refusal for `list_sender_refusals`. `message` starts with "refused"."""
        self.record(reason, message)
        now = time.time()
        refusal = SenderRefusal(microscope, run_name, message[:MAX_MESSAGE_LENGTH], now, now)
        with self._lock:
            last = self._sender_refusals.get((microscope, reason))
            if last and last.message == refusal.message and now - last.last_time_s < REPEAT_INTERVAL_S:
                refusal = replace(refusal, first_time_s=last.first_time_s)
            self._sender_refusals[microscope, reason] = refusal

    def clear_sender_refusals(self, microscope: str | None, run_name: str) -> None:
        """Forget the refusals that the new run `run_name` supersedes. A recent one of another run is kept."""
        with self._lock:
            self._sender_refusals = {
                key: refusal
                for key, refusal in self._sender_refusals.items()
                if refusal.microscope not in (None, microscope)
                or (refusal.run_name != run_name and time.time() - refusal.last_time_s < REPEAT_INTERVAL_S)
            }

    def list_sender_refusals(self, microscope: str | None) -> list[SenderRefusal]:
        """A `microscope` of None selects all."""
        with self._lock:
            return [refusal for refusal in self._sender_refusals.values() if microscope in (None, refusal.microscope)]

    def get_counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
