"""`streamloc serve`: analyze the frames that a camera sends, and show them in the browser."""

import ctypes
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from streamloc.analysis import DriftSource
from streamloc.cli.console import EscapingFormatter, print_line
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import KeysDirectory, Scheduler, Workers, print_compile_notice
from streamloc.cli.signals import run_until_stopped
from streamloc.export.options import ExportOptions
from streamloc.live.analyzer import Analyzer
from streamloc.live.ingest.keyring import Keyring
from streamloc.localization.settings import Settings
from streamloc.server.access import LOOPBACK
from streamloc.server.dashboard import TlsOptions, bind_listener, serve_dashboard
from streamloc.wire.address import DEFAULT_ADDRESS

Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The dashboard's port; 0 takes any free one")]
DriftSourceFlag = Annotated[DriftSource, typer.Option(help=ExportOptions.model_fields["drift_source"].description)]
M_ARENA_MAX = -8  # glibc's mallopt parameter for the maximum number of arenas


@expand_model_flags
def serve(
    *,
    listen: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Address to receive frames on. Unless loopback, senders need a key")
    ] = DEFAULT_ADDRESS,
    host: Annotated[
        str, typer.Option(metavar="IP", help="The dashboard's address; 0.0.0.0 opens it to the network, over HTTPS")
    ] = LOOPBACK,
    port: Port = 8000,
    runs: Annotated[Path, typer.Option(metavar="DIR", help="Store each run in a subdirectory of DIR")] = Path("runs"),
    keys: KeysDirectory = None,
    tls: TlsOptions,
    settings: Settings,
    drift_source: DriftSourceFlag = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Analyze frames as a camera sends them, store each run, and show it in the browser."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("streamloc").setLevel(logging.INFO)
    keyring = Keyring(keys) if keys else None
    analyzer = Analyzer(
        listen,
        runs,
        settings,
        workers,
        keyring=keyring,
        scheduler=scheduler,
        all_noise_models=True,
        drift_source=drift_source,
    )
    with run_until_stopped(), start_servers(analyzer, port, host, tls) as url:
        print_line(f"Send frames to {analyzer.address}. Runs are stored in {runs.absolute()}")
        print_line(f"View only: {url.rpartition('.')[0]}")
        if analyzer.keyring:
            microscope_names = ", ".join(analyzer.keyring.read_public_keys()) or "none yet"
            print_line(
                f"Microscopes with a key: {microscope_names}. `streamloc keys NAME` creates a key and its links."
            )
        while True:
            time.sleep(0.2)  # on Windows no signal interrupts a lock wait, and only Ctrl-C interrupts a sleep


@contextmanager
def start_servers(
    analyzer: Analyzer, port: int, host: str = LOOPBACK, tls: TlsOptions | None = None, keyring: Keyring | None = None
) -> Iterator[str]:
    """Start `analyzer` and then its dashboard. Print and yield the dashboard's URL."""
    if sys.platform == "linux":  # otherwise each run's threads get new malloc arenas, which retain freed memory
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)
    with bind_listener(port, host) as listener:
        print_compile_notice()
        with analyzer, serve_dashboard(analyzer, listener, tls, keyring) as url:
            print_line(f"Dashboard: {url}  (Ctrl-C stops)")
            yield url
