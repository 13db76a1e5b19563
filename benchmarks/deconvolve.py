"""Time each density estimator on dense filaments, and compare with its time limit.

    python benchmarks/deconvolve.py [--threads 2]

Compilation is not timed. The exit status is 1 if a limit is exceeded.
"""

import argparse
import sys
import time

import streamloc
from streamloc.simulation import SCMOS, simulate

SAMPLE = {"structure": "filaments", "density_per_um2": 5, "on_frames": 2, "photon_spread": 0.3}
# Frame size in pixels, frame count, and time limit in seconds.
CASES = {"compressed-sensing": (64, 500, 60), "deconstorm": (64, 500, 60), "3b": (16, 200, 300)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    thread_count, limit_exceeded = parser.parse_args().threads, False
    print("| Method | Movie | Seconds | CPU seconds | Limit |\n|---|---|--:|--:|--:|")
    for method, (size, frame_count, limit_s) in CASES.items():
        frames, _ = simulate(frame_count, shape=(size, size), **SAMPLE)
        streamloc.deconvolve(frames[:16], SCMOS, method=method, region=(0, 0, 2, 2))
        started, started_cpu = time.perf_counter(), time.process_time()
        streamloc.deconvolve(frames, SCMOS, method=method, workers=thread_count)
        seconds, cpu = time.perf_counter() - started, time.process_time() - started_cpu
        print(f"| {method} | {size} x {size} x {frame_count} | {seconds:.1f} | {cpu:.1f} | {limit_s} |", flush=True)
        limit_exceeded |= seconds > limit_s
    sys.exit(limit_exceeded)


if __name__ == "__main__":
    main()
