"""`streamloc replay`: stream a saved movie to the server at a given frame rate."""

import time
from typing import Annotated

import typer

from streamloc.cli.console import print_line
from streamloc.cli.flags import CameraFlags, expand_model_flags
from streamloc.cli.options import KeyFile, MovieFile
from streamloc.core.errors import InputError
from streamloc.io.movies import Movie, MovieChoice, open_movie
from streamloc.io.progress import track_frame_progress
from streamloc.wire.address import DEFAULT_ADDRESS
from streamloc.wire.client import Client

PIXELS_PER_READ = 1 << 20  # small enough that reads do not make the frames arrive in bursts


@expand_model_flags
def replay(
    movie: MovieFile,
    camera: CameraFlags,
    choice: MovieChoice,
    to: Annotated[str, typer.Option(metavar="ADDRESS", help="Address of `streamloc serve`")] = DEFAULT_ADDRESS,
    key: KeyFile = None,
    fps: Annotated[float, typer.Option(metavar="N", help="Frames per second; 0 for no limit")] = 100,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long to wait for an analyzer that makes no progress")
    ] = 120,
) -> None:
    """Send a saved movie to `streamloc serve`, as a camera would. It waits for a slow analyzer, and drops nothing."""
    if not fps >= 0:
        raise InputError(f"--fps must be a number of frames per second, or 0 for no limit, not {fps:g}")
    with open_movie(movie, choice) as frames:
        source = {"file": movie.name, **choice.model_dump(exclude_defaults=True)}
        if corner := camera.corner or frames.placement.corner:
            source |= {"roi_x": corner[0], "roi_y": corner[1]}
        client = Client(
            to, camera.resolve_camera(frames, movie), name=movie.stem, key=key, source=source, timeout_s=timeout
        )
        print_line(f"Sending {movie.name} to {to}, waiting up to {timeout} s for `streamloc serve` there", err=True)
        start_time = time.perf_counter()
        with client:
            _send_frames(frames, client, fps)
    if totals := client.totals:
        elapsed_s = time.perf_counter() - start_time
        print_line(f"Sent {totals.offered:,} frames in {elapsed_s:.1f} s ({totals.offered / elapsed_s:,.0f} fps)")
        print_line(f"Analyzed {totals.analyzed:,}, dropped {totals.dropped:,}")
        print_line(f"Stored {totals.localizations:,} localizations in {totals.folder}")


def _send_frames(movie: Movie, client: Client, fps: float) -> None:
    chunks = movie.iter_chunks(movie.count_frames_in(PIXELS_PER_READ))
    start_time = time.perf_counter()
    with track_frame_progress("Sending", len(movie)) as advance:
        for number, frame in enumerate(frame for chunk in chunks for frame in chunk.pixels):
            if fps and (delay_s := start_time + number / fps - time.perf_counter()) > 0:
                time.sleep(delay_s)
            client.send(frame, wait=True)
            advance(1)
