"""Plot a camera calibration."""

from typing import Any, BinaryIO

import numpy as np
from matplotlib.figure import Figure

from streamloc.calibration.camera.photon_transfer import Image, PhotonTransfer
from streamloc.calibration.camera.pixel_statistics import ChipCalibration


def plot_camera(
    file: BinaryIO, title: str, chip: ChipCalibration | None, transfer: PhotonTransfer | None, electrons_per_adu: float
) -> None:
    """Write a PNG of the pixel maps, their histograms and the photon transfer curve to `file`."""
    maps: dict[str, Image] = {}
    if chip:
        maps = {
            "Offset (ADU)": chip.dark.mean,
            "Read noise (electrons)": np.sqrt(chip.dark.variance) * electrons_per_adu,
        }
        if np.ptp(chip.response):
            maps["Relative gain"] = chip.response
    figure = Figure((max(3.8 * len(maps) + 5 * bool(transfer), 11), 6.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.add_gridspec(2, len(maps) + bool(transfer), width_ratios=[1] * len(maps) + [1.3] * bool(transfer))
    for column, (label, image) in enumerate(maps.items()):
        map_axes, histogram_axes = figure.add_subplot(grid[0, column]), figure.add_subplot(grid[1, column])
        low, high = np.quantile(image, (0.005, 0.995))
        figure.colorbar(map_axes.imshow(image, vmin=low, vmax=high, interpolation="nearest"), shrink=0.8)
        map_axes.set_title(label)
        histogram_axes.hist(image.ravel(), 100, log=True)
        histogram_axes.set(xlabel=label, ylabel="Pixels")
    if transfer:
        _plot_transfer(figure.add_subplot(grid[:, -1]), transfer)
    figure.savefig(file, format="png", dpi=100)


def _plot_transfer(axes: Any, transfer: PhotonTransfer) -> None:
    endpoints = np.array([-transfer.intercept / transfer.slope, transfer.means.max()])
    axes.plot(transfer.means, transfer.variances, "o", label="Measured")
    axes.plot(endpoints, transfer.slope * endpoints + transfer.intercept, label=f"Slope {transfer.slope:.4g} ADU")
    axes.set(title="Photon transfer", xlabel="Mean (ADU)", ylabel="Variance (ADU²)")
    axes.legend()
