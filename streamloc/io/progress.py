"""A progress bar over the frames of a movie."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def track_frame_progress(label: str, frame_count: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of frames. The bar is shown only if stderr is a terminal."""
    console = Console(stderr=True)
    columns = label, BarColumn(), MofNCompleteColumn(), "frames", TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not (show and console.is_terminal)) as progress:
        yield partial(progress.advance, progress.add_task(label, total=frame_count))
