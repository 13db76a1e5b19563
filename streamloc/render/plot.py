"""Small SVG line plots to embed in a self-contained HTML report."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

COLOURS = ("#0072b2", "#d55e00", "#777")


def render_line_plot(
    title: str, x_label: str, x: Sequence[float], lines: Mapping[str, Sequence[float | None]], *, log: bool = False
) -> str:
    """Return an HTML `img` element that plots `lines` against `x`, or "" if there is nothing to plot.

    The y axis includes zero. `log` makes the x axis logarithmic.
    """
    y_values = np.array(list(lines.values()), float)
    if len(x) < 2 or not np.ptp(x) or not np.isfinite(y_values).any():
        return ""
    axes = (figure := Figure((3.8, 2.5))).add_axes((0.16, 0.18, 0.8, 0.7))
    for name, y, colour in zip(lines, y_values, COLOURS, strict=False):
        axes.plot(x, y, color=colour, linewidth=1.2, label=name)
    axes.axhline(0, color="#ddd", linewidth=0.8, zorder=0)
    axes.set(title=title, xlabel=x_label, xscale="log" if log else "linear", xmargin=0)
    if not y_values.any():
        axes.set_ylim(-1, 1)
    axes.spines[["top", "right"]].set_visible(False)
    if log:
        steps = (1,) if max(x) > 100 * min(x) else (1, 2, 5)  # within a decade, Matplotlib uses linear ticks
        axes.xaxis.set(major_locator=LogLocator(subs=steps), major_formatter="{x:,g}", minor_formatter=NullFormatter())
    if len(lines) > 1:
        axes.legend(frameon=False)
    figure.savefig(file := io.BytesIO(), format="svg")
    return f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}">'
