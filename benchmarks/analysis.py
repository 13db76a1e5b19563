"""Measure the CPU time and memory of the live analyses on a long run, added chunk by chunk.

python benchmarks/analysis.py [MILLIONS OF LOCALIZATIONS]
"""

import sys
import time
import tracemalloc
from collections import Counter

import numpy as np
from drift import make_drift_free_blinks

from streamloc import Localizations
from streamloc.analysis import DriftTracker, FrcTracker, NenaTracker

CHUNK_FRAMES, DRIFT_NM_PER_FRAME = 100, 0.01


def iter_chunks(row_count):
    """Yield about `row_count` rows by repeating 20 chunks of filaments, with new noise and a linear drift."""
    rng = np.random.default_rng(0)
    frame, positions, precision = make_drift_free_blinks(rng, "filaments", 20 * CHUNK_FRAMES, 100, 0, 1)
    boundaries = np.searchsorted(frame, np.arange(21) * CHUNK_FRAMES)
    for k in range(int(row_count / len(frame) * 20)):
        rows = slice(boundaries[k % 20], boundaries[k % 20 + 1])
        frames = frame[rows] + k // 20 * 20 * CHUNK_FRAMES
        drifted = positions[rows] + DRIFT_NM_PER_FRAME * frames + rng.normal(0, 3, (len(frames), 2)) @ (1, 1j)
        yield Localizations(
            {"frame": frames, "x_nm": drifted.real, "y_nm": drifted.imag, "precision_nm": precision[rows]}
        )


def main(row_count):
    tracemalloc.start()
    drift, seconds = DriftTracker(), Counter()
    trackers = {"drift": drift, "NeNA": NenaTracker(), "FRC": FrcTracker()}
    for table in iter_chunks(row_count):
        for name, tracker in trackers.items():
            started = time.process_time()
            tracker.add(table)
            seconds[name] += time.process_time() - started
    print(*(f"{name}: {1e9 * cpu_s / row_count:.0f} ns per localization" for name, cpu_s in seconds.items()), sep="\n")
    started = time.process_time()
    refined, frames = drift.refined(), np.arange(table["frame"][-1])
    residual_nm = np.std(refined.at(frames) @ (1, 1j) - DRIFT_NM_PER_FRAME * frames)
    print(f"refinement: {time.process_time() - started:.2f} s, {residual_nm:.2f} nm residual; {refined}")
    print(f"peak memory: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")


if __name__ == "__main__":
    main(1e6 * float(sys.argv[1] if sys.argv[1:] else 100))
