"""Time `streamloc export` and `streamloc analyze` on a table of ten million rows, from start to exit."""

import subprocess
import sys
import tempfile
import time

import numpy as np

import streamloc

ROW_COUNT, FRAME_COUNT, FIELD_NM, ON_FRAMES = 10_000_000, 50_000, 50_000, 4
COMMANDS = (
    "export raw.parquet -o converted.csv --no-drift",
    "export raw.parquet -o blinks.parquet -o blinks.png --merged --precision-max 5",
    "analyze raw.parquet",
)


def build_table() -> streamloc.Localizations:
    """Return blinks of 100,000 sites that drift by 200 nm."""
    rng, blink_count = np.random.default_rng(0), ROW_COUNT // ON_FRAMES
    sites = rng.uniform(0, FIELD_NM, (100_000, 2))[rng.integers(100_000, size=blink_count)].repeat(ON_FRAMES, axis=0)
    frames = (np.sort(rng.integers(FRAME_COUNT, size=blink_count))[:, None] + np.arange(ON_FRAMES)).ravel()
    photons = rng.uniform(200, 2000, ROW_COUNT)
    precision_nm = 250 / np.sqrt(photons)
    x, y = (sites + precision_nm[:, None] * rng.normal(size=sites.shape)).T
    columns = {"x_nm": x + 200 * frames / FRAME_COUNT, "y_nm": y, "photons": photons, "precision_nm": precision_nm}
    return streamloc.Localizations({"frame": frames} | columns)[np.argsort(frames, kind="stable")]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        streamloc.write_table(build_table(), f"{directory}/raw.parquet")
        for command in COMMANDS:
            start_s = time.perf_counter()
            subprocess.run([sys.executable, "-m", "streamloc", *command.split()], cwd=directory, check=True)
            print(f"{time.perf_counter() - start_s:.1f} s: streamloc {command}", flush=True)


if __name__ == "__main__":
    main()
