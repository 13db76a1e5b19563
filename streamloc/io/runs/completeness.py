"""Count the frames that can be read from a run, and describe the ones that it lacks."""

from collections.abc import Iterable, Iterator

from streamloc.io.runs.batch import Batch, count_frames
from streamloc.io.runs.info import RunInfo


class CompletenessCheck:
    """Compares `info`, which must predate the read, with the batches that have passed through `count_batches`."""

    def __init__(self, info: RunInfo) -> None:
        self._info = info
        self._frame_count = self._row_count = self._next_frame = 0

    def count_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._frame_count += count_frames(batch.frames)
            self._row_count += len(batch.localizations)
            self._next_frame = int(batch.frames["frame"][-1]) + 1
            yield batch

    def get_counted_info(self) -> RunInfo:
        """Return `info` with counts that include the batches stored after it was written, as before a crash."""
        info = self._info
        if self._frame_count <= info.frames_analyzed:
            return info
        counts = {
            "frames_offered": max(info.frames_offered, self._next_frame),
            "frames_analyzed": self._frame_count,
            "localizations": self._row_count,
        }
        return info.model_copy(update=counts)

    def describe_damage(self) -> str | None:
        if self._frame_count < (stored_count := self._info.frames_analyzed):
            return f"is damaged: only {self._frame_count:,} of its {stored_count:,} frames can be read"
        return None

    def list_warnings(self) -> tuple[str, ...]:
        """Return one ASCII sentence for each reason why the run lacks frames, or none if it is complete."""
        info = self.get_counted_info()
        reasons = [self.describe_damage()]
        for count, cause in (info.frames_dropped, "dropped"), (info.frames_previewed, "only previewed"):
            if count > 0:
                reasons.append(f"lacks {count:,} of its {info.frames_offered:,} frames, which were {cause}")
        if info.stopped:
            reasons.append("was ended by stopping the analyzer, so any later frames are missing")
        elif info.state != "finished":
            reasons.append(f"is marked {info.state}, so any later frames are missing")
        return tuple(f"the run {reason}" for reason in reasons if reason)
