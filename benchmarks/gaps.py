"""Time every feature through every interface, on unusual inputs: `python benchmarks/gaps.py [SECTION ...]`.

Each line gives the CPU time, its ratio to the first line of the group, and the peak increase in memory. For a tenfold
input, a ratio of up to 10 is linear. Compilation is not timed. The memory measurement requires Linux.
"""

import argparse
import ctypes
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import tifffile
from depth_fits import SCENES, calibrate_model
from viewers import fetch_api, parse_header, run_server

import streamloc
from streamloc.calibration.camera.gain_from_blinking import estimate_transfer_from_blinking
from streamloc.calibration.camera.pixel_statistics import measure_chip
from streamloc.export.exporter import export_localizations
from streamloc.export.options import ExportOptions
from streamloc.io.tables import TableInfo
from streamloc.simulation import EMCCD, SCMOS, Scene, bead_stack, simulate, with_pixel_maps

BASE_SCENE = Scene(shape=(256, 256))
FRAME_COUNT, DISTINCT_FRAMES = 1024, 64
LARGE_SHAPE = (810, 810)  # ten times the area
EIGHT_BIT_CAMERA = SCMOS.model_copy(update={"offset": 25.0, "electrons_per_adu": 2.0})  # a quarter of the ADU
CAMERA_FLAGS = ["--pixel-size", "100", "--offset", "100", "--electrons-per-adu", "0.5"]
# The child reads its own peak from /proc, because `ru_maxrss` starts from the parent's.
CLI_SCRIPT = """import atexit, sys; from streamloc.cli import main
atexit.register(lambda: print(open('/proc/self/status').read())); main(sys.argv[1:])"""


def parse_megabytes(status, field):
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


class MeasurementGroup:
    def __init__(self, title):
        print(f"\n{title}", flush=True)
        self.baseline_s = None

    def print_row(self, name, seconds, peak_mb):
        self.baseline_s = self.baseline_s or seconds
        print(f"  {name:36}{1000 * seconds:9.1f} ms{seconds / self.baseline_s:8.2f}×{peak_mb:7.0f} MB", flush=True)

    @contextmanager
    def measure_block(self, name, pid=None):
        proc_directory, clock = Path(f"/proc/{pid or os.getpid()}"), ctypes.c_int()
        ctypes.CDLL(None).malloc_trim(0)
        ctypes.CDLL(None).clock_getcpuclockid(pid or 0, ctypes.byref(clock))
        (proc_directory / "clear_refs").write_text("5")  # resets the peak
        initial_mb = parse_megabytes((proc_directory / "status").read_text(), "VmRSS")
        started = time.clock_gettime(clock.value)
        yield
        seconds = time.clock_gettime(clock.value) - started
        self.print_row(name, seconds, parse_megabytes((proc_directory / "status").read_text(), "VmHWM") - initial_mb)

    def measure_call(self, name, function, *arguments, warm_up=True, **keywords):
        if warm_up:
            function(*arguments, **keywords)
        with self.measure_block(name):
            function(*arguments, **keywords)

    def measure_localize(self, name, frames, camera=SCMOS, **settings):
        streamloc.localize(frames[:130], camera, progress=False, **settings)
        self.measure_call(name, streamloc.localize, frames, camera, warm_up=False, progress=False, **settings)

    def measure_command(self, name, *arguments):
        before = sum(os.times()[2:4])
        process = subprocess.run(
            [sys.executable, "-c", CLI_SCRIPT, *map(str, arguments)], check=True, capture_output=True
        )
        self.print_row(name, sum(os.times()[2:4]) - before, parse_megabytes(process.stdout.decode(), "VmHWM"))


@cache
def simulate_tile(scene):
    return simulate(DISTINCT_FRAMES, scene)[0]


def make_movie(frame_count=FRAME_COUNT, shape=BASE_SCENE.shape, scene=BASE_SCENE, **changes):
    """Return a short simulated movie, tiled to `frame_count` frames of `shape`."""
    tile = simulate_tile(scene.replace_fields(**changes))[:frame_count, : shape[0], : shape[1]]
    return np.pad(
        tile,
        [(0, length - tile_length) for length, tile_length in zip((frame_count, *shape), tile.shape, strict=True)],
        "wrap",
    )


def make_table(row_count=40_000, frame_count=1000, frame_size=256):
    """Return a table and its `TableInfo`, for molecules that blink 20 times each and drift by 100 nm."""
    rng = np.random.default_rng(0)
    frame = np.sort(rng.integers(frame_count, size=row_count))
    sites = rng.uniform(200, 100 * frame_size - 300, (2, row_count // 20))
    x, y = np.float32(
        sites[:, rng.integers(row_count // 20, size=row_count)]
        + rng.normal(0, 8, (2, row_count))
        + 100 * frame / frame_count
    )
    typical = {"photons": 2000, "background": 20, "sigma_nm": 130, "precision_nm": 8}
    columns = {name: np.full(row_count, value, np.float32) for name, value in typical.items()}
    info = TableInfo(source={}, width=frame_size, height=frame_size, frames=frame_count, camera=SCMOS, settings={})
    return streamloc.Localizations({"frame": frame, "x_nm": x, "y_nm": y, **columns}), info


def benchmark_inputs(_):
    group, base_movie = MeasurementGroup(f"localize, {FRAME_COUNT} frames of 256 × 256 or as many pixels"), make_movie()
    group.measure_localize("plain", base_movie)
    for shape in ((301, 217), (17, 3855), (3855, 17), (16, 16), (2048, 2048)):
        group.measure_localize(f"{shape[1]} × {shape[0]}", make_movie(base_movie.size // (shape[0] * shape[1]), shape))
    group.measure_localize("8-bit", np.uint8(np.minimum(base_movie // 4, 255)), EIGHT_BIT_CAMERA)
    group.measure_localize("float32", np.float32(base_movie))
    group.measure_localize("big-endian", base_movie.astype(">u2"))
    group.measure_localize("transposed view", base_movie.transpose(0, 2, 1))
    group.measure_localize("σ of 2.5 pixels", make_movie(psf_sigma_nm=250, photons=6000))
    group.measure_localize(
        "σ of 5 pixels, a quarter as dense", make_movie(psf_sigma_nm=500, photons=3e4, density_per_um2=0.025)
    )
    group.measure_localize("no spots", make_movie(density_per_um2=0))
    group.measure_localize("all zero", np.zeros_like(base_movie))
    group.measure_localize("offset given as 0", base_movie, SCMOS.model_copy(update={"offset": 0.0}))
    group.measure_localize("saturated spots", make_movie(photons=4e5))
    group.measure_localize("10× the density, frames ÷ 10", make_movie(FRAME_COUNT // 10, density_per_um2=1))
    group.measure_localize("50× the density, frames ÷ 10", make_movie(FRAME_COUNT // 10, density_per_um2=5))
    group.measure_localize("300× the density, frames ÷ 10", make_movie(FRAME_COUNT // 10, density_per_um2=30))
    group.measure_localize("one frame", base_movie[:1])
    group.measure_localize("10× the frames", make_movie(10 * FRAME_COUNT))
    group.measure_localize("10× the field", make_movie(shape=LARGE_SHAPE))


def benchmark_cameras(_):
    for shape, frame_count in ((BASE_SCENE.shape, FRAME_COUNT), ((2048, 2048), 48)):
        group = MeasurementGroup(f"Cameras, {frame_count} frames of {shape[1]} × {shape[0]}")
        group.measure_localize("plain", make_movie(frame_count, shape))
        tile_camera = with_pixel_maps(SCMOS, BASE_SCENE.shape)
        planes = np.tile(tile_camera.maps.planes, (1, shape[0] // 256, shape[1] // 256))
        mapped_camera = tile_camera.model_copy(update={"maps": tile_camera.maps.from_planes(planes, name="tiled")})
        group.measure_localize("pixel maps", make_movie(frame_count, shape, camera=tile_camera), mapped_camera)
        group.measure_localize(
            "saturation given", make_movie(frame_count, shape), SCMOS.model_copy(update={"saturation_adu": 4095})
        )
        group.measure_localize("EMCCD", make_movie(frame_count, shape, camera=EMCCD), EMCCD)
        group.measure_localize(
            "EMCCD, exact", make_movie(frame_count, shape, camera=EMCCD, background=0.3, photons=200), EMCCD
        )


def benchmark_3d(directory):
    group = MeasurementGroup("3D, 256 frames of 256 × 256")
    group.measure_localize("2D", make_movie(256))
    for model in ("astigmatic", "spline"):
        group.measure_localize(model, make_movie(256, scene=SCENES[model]), psf=calibrate_model(model, directory))
    scene, localize = SCENES["spline"], partial(group.measure_localize, psf=calibrate_model("spline", directory))
    localize("spline, one frame", make_movie(1, scene=scene))
    localize("spline, 10× the density, frames ÷ 10", make_movie(26, scene=scene, density_per_um2=1))
    localize("spline, 10× the frames", make_movie(2560, scene=scene))
    localize("spline, 10× the field", make_movie(256, LARGE_SHAPE, scene))


def benchmark_tables(directory):
    sizes = {
        "40,000 rows": make_table(),
        "10× the rows and frames": make_table(400_000, 10_000),
        "10× the rows and field": make_table(400_000, frame_size=LARGE_SHAPE[0]),
        "10× the frames": make_table(frame_count=10_000),
        "10× the field": make_table(frame_size=LARGE_SHAPE[0]),
    }

    def make_exporter(suffix):
        return lambda rows, info: export_localizations(
            [rows], info, [directory / f"out{suffix}"], ExportOptions(drift=False, overwrite=True)
        )

    features = {
        "correct_drift": lambda rows, _: streamloc.correct_drift(rows),
        "evaluate": lambda rows, _: streamloc.evaluate(rows, rows),
    } | {f"export to {suffix}": make_exporter(suffix) for suffix in (".csv", ".hdf5", ".tif", ".png")}
    for title, feature in features.items():
        group = MeasurementGroup(title)
        for name, size in sizes.items():
            group.measure_call(name, feature, *size, warm_up=group.baseline_s is None)


def benchmark_deconvolution(_):
    for method in ("deconstorm", "compressed-sensing"):
        group = MeasurementGroup(f"deconvolve, {method}")
        for name, frame_count, size in (("4 of 32 × 32", 4, 32), ("10× the frames", 40, 32), ("10× the field", 4, 101)):
            dense_movie = make_movie(
                frame_count, (size, size), BASE_SCENE.replace_fields(shape=(128, 128)), density_per_um2=5
            )
            settings = {"method": method, "psf_sigma_nm": 130, "progress": False, "warm_up": group.baseline_s is None}
            group.measure_call(name, streamloc.deconvolve, dense_movie, SCMOS, **settings)


def benchmark_calibrations(_):
    group, scene = MeasurementGroup("calibrate_psf, spline"), SCENES["spline"].replace_fields(shape=(128, 128))
    stack = bead_stack(scene, 41, 40, beads=4, bead_photons=30_000)[0]
    for name, beads in (("4 beads", stack), ("9× the field and beads", np.tile(stack, (1, 3, 3)))):
        group.measure_call(
            name, streamloc.calibrate_psf, beads, SCMOS, model="spline", z_step_nm=40, warm_up=not group.baseline_s
        )
    sizes = {
        "200 of 256 × 256": (200, BASE_SCENE.shape),
        "10× the frames": (2000, BASE_SCENE.shape),
        "10× the field": (200, LARGE_SHAPE),
    }
    group = MeasurementGroup("calibrate camera, from dark and illuminated frames")
    for name, size in sizes.items():
        dark, *illuminated = (
            streamloc.open_movie(make_movie(*size, density_per_um2=0, background=background)) for background in (0, 200)
        )
        group.measure_call(name, measure_chip, dark, illuminated, warm_up=not group.baseline_s)
    group = MeasurementGroup("calibrate camera, from a blinking movie")
    for name, size in sizes.items():
        blinking = streamloc.open_movie(make_movie(*size, unevenness=0.6))
        group.measure_call(name, estimate_transfer_from_blinking, blinking, warm_up=not group.baseline_s)


def benchmark_commands(directory):
    group = MeasurementGroup("CLI commands, with total memory")
    path, table_path = directory / "movie.tif", directory / "table.csv"
    sizes = {
        "plain": (FRAME_COUNT,),
        "one frame": (1,),
        "10× the frames": (10 * FRAME_COUNT,),
        "10× the field": (FRAME_COUNT, LARGE_SHAPE),
    }
    streamloc.correct_drift(streamloc.localize(make_movie(), SCMOS, progress=False))
    for name, size in sizes.items():
        tifffile.imwrite(path, make_movie(*size))
        group.measure_command(f"localize, {name}", "localize", path, "-o", table_path, "--overwrite", *CAMERA_FLAGS)
    group.measure_command("evaluate that table", "evaluate", table_path, table_path)
    group.measure_command("--help", "--help")


def fetch_run(port, path, **query):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        return fetch_api(connection, f"runs/{path}", **query)


def benchmark_live(directory):
    base_movie, mapped_camera = make_movie(256), with_pixel_maps(SCMOS, BASE_SCENE.shape)
    runs = {
        "plain": lambda: (base_movie, SCMOS),
        "217 × 301": lambda: (make_movie(256, (301, 217)), SCMOS),
        "16 × 16, pixels ÷ 10": lambda: (make_movie(256 * 256 // 10, (16, 16)), SCMOS),
        "8-bit": lambda: (np.uint8(np.minimum(base_movie // 4, 255)), EIGHT_BIT_CAMERA),
        "pixel maps": lambda: (make_movie(256, camera=mapped_camera), mapped_camera),
        "one frame": lambda: (base_movie[:1], SCMOS),
        "10× the frames": lambda: (make_movie(2560), SCMOS),
        "10× the field": lambda: (make_movie(256, LARGE_SHAPE), SCMOS),
    }
    streamloc.localize(*runs["pixel maps"](), progress=False)
    with run_server(directory / "runs") as (address, port, process):
        group, run_ids = MeasurementGroup("Live: the server's cost for 256 frames, including the final analysis"), {}
        for name, make_input in runs.items():
            frames, camera = make_input()
            with group.measure_block(name, process.pid):
                with streamloc.Client(address, camera, buffer_bytes=256 << 20) as client:
                    for frame in frames:
                        client.send(frame, wait=True)
                run_ids[name] = streamloc.open_run(client.totals.folder).info.id
                while not json.loads(fetch_run(port, f"{run_ids[name]}/analysis")).get("final"):
                    time.sleep(0.1)
        for name in ("plain", "10× the frames", "10× the field"):
            group = MeasurementGroup(f"HTTP, {name}")
            full_view = {"left_nm": 0, "top_nm": 0, "width": 1400, "height": 1000}
            while parse_header(fetch_run(port, f"{run_ids[name]}/image", **full_view, pixel_nm=100))["complete"] < 1:
                time.sleep(0.1)
            views = {"image": full_view | {"pixel_nm": 81}, "image, close up": full_view | {"pixel_nm": 2}}
            views |= dict.fromkeys(("history", "histograms", "download/table.csv", "download/image.png"), None)
            for view, query in views.items():
                with group.measure_block(view, process.pid):
                    fetch_run(port, f"{run_ids[name]}/{view.partition(',')[0]}", **query or {})


SECTIONS = {
    "inputs": benchmark_inputs,
    "cameras": benchmark_cameras,
    "depth": benchmark_3d,
    "tables": benchmark_tables,
    "density": benchmark_deconvolution,
    "calibrations": benchmark_calibrations,
    "commands": benchmark_commands,
    "live": benchmark_live,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all if none is given")
    warnings.simplefilter("ignore")
    for section in parser.parse_args().sections or SECTIONS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            SECTIONS[section](Path(temporary_directory))
