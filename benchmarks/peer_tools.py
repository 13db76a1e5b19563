"""Tool adapters for `peers.py` and `depth.py`: streamloc with its defaults, the other tools tuned for speed.

Each `prepare_*` function returns the callable to time, and a function that converts its result to rows of (frame, x, y,
and z in 3D), in nm from the outer corner of the first pixel. Imports are local, so that a process loads only one tool.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import tifffile

BOX_SIZE = 7  # the size that streamloc selects for these movies
ITERATIONS = 2  # on these movies, the other tools' default limits are no more precise
COLUMNS = ("frame", "x_nm", "y_nm", "z_nm")

# Picasso's 3D settings, tuned against the ground truth of the movie in `depth.py`.
BOX_SIZE_3D, GRADIENT_3D, BEAD_GRADIENT = 9, 2000, 10_000
ELLIPSE_ITERATIONS, SPLINE_ITERATIONS = 4, 6
CURVE_RANGE_NM = 600  # z range, on each side of focus, of the fitted width curves
MAX_DEVIANCE_RATIO = 3  # relative to the median


def prepare_streamloc_library(path, camera, thread_count, **settings):
    import streamloc

    frames = tifffile.imread(path)
    return (
        lambda: streamloc.localize(frames, camera, workers=thread_count, **settings),
        lambda table: np.column_stack([table[name] for name in COLUMNS if name in table]),
    )


def prepare_streamloc_command(path, camera, thread_count):
    table_path = path.with_suffix(".csv")
    arguments = [
        sys.executable,
        "-m",
        "streamloc",
        "localize",
        path,
        "-o",
        table_path,
        "--overwrite",
        f"--workers={thread_count}",
    ]
    arguments += [f"--pixel-size={camera.pixel_size_nm}", f"--offset={camera.offset}"]
    arguments += [f"--electrons-per-adu={camera.electrons_per_adu}", f"--read-noise={camera.read_noise_e}"]
    return (
        lambda: subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL),
        lambda _: np.loadtxt(table_path, delimiter=",", skiprows=1, usecols=(1, 2, 3), ndmin=2) - [1, 0, 0],
    )


def prepare_smappy(path, camera, thread_count):
    """Run one single-threaded engine per thread. smappy's own threading is slower: its NumPy steps stay serial."""
    from smappy import detect, metadata, pipeline, psf

    pixel_um = camera.pixel_size_nm / 1000
    camera_metadata = metadata.CameraMetadata(
        conversion=camera.electrons_per_adu, offset=camera.offset, pixelsize_um=pixel_um, em_on=False
    )
    # The narrowest filter with a radius of 4, the minimum at which smappy applies it separably.
    finder = detect.PeakFinder(detect.DoGFilter(1.51), detect.AbsoluteCutoff(6))
    settings = pipeline.FitSettings(roisize=BOX_SIZE, iterations=ITERATIONS, n_threads=1)

    def fit_frames(frames, first_frame):
        block_size = max(1, (1 << 20) // frames[0].size)
        blocks = (
            (first_frame + start, frames[start : start + block_size]) for start in range(0, len(frames), block_size)
        )
        parts = []
        pipeline.fit_stack(
            blocks, camera_metadata, finder, psf.GaussianPSF(1.3), settings, sink=parts.append, read_ahead=0
        )
        return parts

    def get_positions(results):
        rows = [np.column_stack([part["frame"], part["x_nm"], part["y_nm"]]) for parts in results for part in parts]
        return np.concatenate(rows) + np.array([0, 0.5, 0.5]) * camera.pixel_size_nm

    return _split_across_threads(fit_frames, tifffile.imread(path), thread_count), get_positions


def prepare_picasso(path, camera, thread_count, gradient=3000, iterations=ITERATIONS):
    """Fit a round Gaussian."""
    from picasso import localize

    def fit_spots(detections, spots):
        fits = localize.fit_spots_gauss(spots, spherical=True, max_iterations=iterations, parallel=False)
        return localize.locs_from_fits_gauss(
            detections, fits, box=BOX_SIZE, em=False, spherical=True, pixelsize=camera.pixel_size_nm
        )

    return _prepare_picasso_steps(tifffile.imread(path), camera, thread_count, gradient, BOX_SIZE, fit_spots)


def prepare_picasso_astigmatic(path, camera, thread_count, calibration):
    """Fit an elliptical Gaussian by MLE, and look up z from its widths. Drop widths that are far from the curves."""
    from picasso import zfit

    frames = tifffile.imread(path)

    def fit_spots(detections, spots):
        table, info = _fit_ellipses(camera, detections, spots, ELLIPSE_ITERATIONS), _build_movie_info(frames, camera)
        return zfit.zfit(table, info, calibration=calibration, fitting_method="gaussmle", filter=1)[0]

    return _prepare_picasso_steps(frames, camera, thread_count, GRADIENT_3D, BOX_SIZE_3D, fit_spots)


def prepare_picasso_spline(path, camera, thread_count, calibration):
    """Fit a spline by MLE, and drop poor fits. One z start is as accurate here as the default 5, and 3× as fast."""
    from picasso import localize

    options = {"n_z_starts": 1, "max_iterations": SPLINE_ITERATIONS, "parallel": False}

    def fit_spots(detections, spots):
        fits, log_likelihood = localize.fit_spots_splinefit(spots, calibration, mle=True, return_stats=True, **options)[
            :2
        ]
        accepted = log_likelihood > MAX_DEVIANCE_RATIO * np.nanmedian(log_likelihood)
        return localize.locs_from_fits_spline(
            detections[accepted],
            fits[accepted],
            box=BOX_SIZE_3D,
            em=False,
            calibration=calibration,
            pixelsize=camera.pixel_size_nm,
        )

    return _prepare_picasso_steps(tifffile.imread(path), camera, thread_count, GRADIENT_3D, BOX_SIZE_3D, fit_spots)


def calibrate_picasso(beads, step_nm, camera):
    """Return the calibrations for `prepare_picasso_astigmatic` and `prepare_picasso_spline`."""
    import matplotlib
    from picasso import localize, spline, zfit

    matplotlib.use("agg")  # `calibrate_z` shows a figure
    info, focus_plane, plane_radius = _build_movie_info(beads, camera), len(beads) // 2, round(CURVE_RANGE_NM / step_nm)
    [ellipses] = _prepare_picasso_steps(beads, camera, 1, BEAD_GRADIENT, BOX_SIZE_3D, partial(_fit_ellipses, camera))[
        0
    ]()
    return (
        zfit.calibrate_z(
            ellipses,
            info,
            d=step_nm,
            magnification_factor=1,
            frame_bounds=(focus_plane - plane_radius, focus_plane + plane_radius),
        ),
        spline.calibrate_spline(
            beads,
            info,
            camera_info=_build_camera_info(camera),
            box=BOX_SIZE_3D,
            identification_method=localize.NetGradient(BEAD_GRADIENT),
            d=step_nm,
            magnification_factor=1,
        ),
    )


def _prepare_picasso_steps(frames, camera, thread_count, gradient, box_size, fit_spots):
    """Run the steps of `picasso.localize.localize`, without building a table per frame."""
    import pandas
    from picasso import localize

    method, camera_info = localize.NetGradient(gradient), _build_camera_info(camera)

    def localize_frames(frames, first_frame):
        peaks = [localize.identify_in_frame(frame, method, box_size) for frame in frames]
        y, x, gradients = map(np.concatenate, zip(*peaks, strict=True))
        frame = np.repeat(np.arange(len(frames)), [len(rows) for rows, _, _ in peaks])
        detections = pandas.DataFrame({"frame": frame, "x": x, "y": y, "net_gradient": gradients})
        table = fit_spots(detections, localize.get_spots(frames, detections, box=box_size, camera_info=camera_info))
        return table.assign(frame=table["frame"] + first_frame)

    def get_positions(tables):
        rows = pandas.concat(tables).filter(["frame", "x", "y", "z"]).dropna().to_numpy(float, copy=True)
        rows[:, 1:3] += 0.5 * camera.pixel_size_nm
        rows[:, 3:] *= -1  # Picasso's z decreases from a stack's first plane to its last
        return rows

    return _split_across_threads(localize_frames, frames, thread_count), get_positions


def _fit_ellipses(camera, detections, spots, iterations=None):
    from picasso import localize

    fits = localize.fit_spots_gauss(spots, mle=True, max_iterations=iterations, parallel=False)
    return localize.locs_from_fits_gauss(
        detections, fits, box=spots.shape[1], em=False, mle=True, pixelsize=camera.pixel_size_nm
    )


def _build_camera_info(camera):
    return {
        "Baseline": camera.offset,
        "Sensitivity": camera.electrons_per_adu,
        "Gain": 1,
        "Pixelsize": camera.pixel_size_nm,
    }


def _build_movie_info(frames, camera):
    return [dict(zip(("Frames", "Height", "Width"), frames.shape, strict=True), Pixelsize=camera.pixel_size_nm)]


def to_table(rows):
    from streamloc import Localizations

    return Localizations(dict(zip(COLUMNS, rows.T, strict=False)))


def _split_across_threads(fit, frames, thread_count):
    """Return a callable that runs `fit(frames, first_frame)` on an equal part of `frames` per thread."""
    starts = range(0, len(frames), -(-len(frames) // thread_count))

    def run_threads():
        with ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(lambda start: fit(frames[start : start + starts.step], start), starts))

    return run_threads


TOOLS = {
    "streamloc": prepare_streamloc_library,
    "streamloc localize": prepare_streamloc_command,
    "smappy": prepare_smappy,
    "Picasso": prepare_picasso,
}
