"""Write the pages of `report` and `trial`, which have no script and load nothing, and draw their pictures.

A picture is an SVG data URL. No text from a user's file goes into one.
"""

import base64
import io
from operator import itemgetter
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sglang_ep.cli.simulate import frontier
from sglang_ep.cli.status import PART_TITLES
from sglang_ep.cli.terminal import Result
from sglang_ep.config import BASELINE, ON
from sglang_ep.formats.writing import replacing
from sglang_ep.simulator.planned import Score

_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "sglang-ep", "font.size": 9, "axes.edgecolor": "#888"}
_WIDTH, _RED, _BLUE = 11.5, "#b2182b", "#2166ac"
_MOST_POINTS, _MOST_LABELLED = 1000, 8
# The colours run from 1/n to n times the mean, for the least of these that covers nearly all cells.
_SPANS = (1.1, 1.25, 1.5, 2, 4, 8, 16)
_GAIN = itemgetter("extra_gb_per_rank", "speed_up_over_eplb")
# By whether the settings are plain SGLang's.
_SERIES = {True: (_RED, "s", "Plain SGLang"), False: (_BLUE, "o", "sglang-ep")}
_SIDES = {BASELINE: ("Baseline", _RED), ON: ("sglang-ep", _BLUE)}
_PART_COLOURS = ("#1b7837", "#d6604d", "#f1a340", "#ccc")


def write_html(path: Path, template: str, **values: object) -> None:
    """The template draws its own pictures, since the style holds only while it is rendered."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sglang_ep.cli", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    with matplotlib.rc_context(_STYLE):
        page = environment.get_template(template).render(values)
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def _as_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def over_mean(loads: np.ndarray) -> np.ndarray:
    """loads: [layers, columns]. A layer with none is NaN."""
    mean = loads.mean(axis=1, keepdims=True)
    return np.divide(loads, mean, out=np.full(loads.shape, np.nan), where=mean > 0)


def gain_for_memory(layout: Result) -> str:
    """Draw each side's best settings that fit. layout: one of `simulate`'s."""
    figure = Figure((_WIDTH, 2.9))
    axes = figure.add_axes((0.065, 0.17, 0.7, 0.79))
    axes.axhline(1, color="#888", linewidth=0.8)
    for plain, (colour, marker, label) in _SERIES.items():
        points = np.reshape([_GAIN(row) for row in frontier(layout, plain)], (-1, 2))
        axes.plot(*points.T, marker=marker, color=colour, label=label, linewidth=1.2)
    if best := layout["advice"]["setting"]:
        axes.plot(*_GAIN(best), "o", markersize=15, fillstyle="none", color="black", label="Recommended")
    axes.set(xlabel="Extra memory on each rank, in GB", ylabel="MoE speed over SGLang's best")
    axes.margins(y=0.12)
    axes.grid(color="#e4e4e4")
    axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False, labelspacing=1)
    return _as_url(figure)


def links(unit: str, before: np.ndarray, after: np.ndarray) -> str:
    """Draw the part of each unit's tokens that crosses to each other. before, after: [units, units]."""
    own = np.eye(len(before), dtype=np.bool_)
    shares = {title: np.where(own, np.nan, sent * 100) for title, sent in (("Before", before), ("After", after))}
    highest = max(np.nan_to_num(values).max() for values in shares.values()) or 1
    labels = f"To {unit}", f"From {unit}", "Part of the sender's tokens, in %"
    figure, _ = _heat_maps(shares, "Oranges", Normalize(0, highest), *labels)
    for axes, values in zip(figure.axes, shares.values(), strict=False):
        for source, target in np.argwhere(~own) if len(own) <= _MOST_LABELLED else ():
            share = values[source, target]
            colour = "white" if share > 0.6 * highest else "black"
            axes.text(target, source, f"{share:.0f}%", ha="center", va="center", color=colour)
    return _as_url(figure)


def loads(column: str, ratios: dict[str, np.ndarray]) -> str:
    """ratios: [layers, columns] of each title, from `over_mean`."""
    reach = max(np.nanquantile(values, 0.995) for values in ratios.values())
    span = next((span for span in _SPANS if span >= reach), _SPANS[-1])
    logs = {title: np.log(values.clip(1 / span, span)) for title, values in ratios.items()}
    scale, ticks = Normalize(-np.log(span), np.log(span)), span ** np.linspace(-1, 1, 5)
    figure, bar = _heat_maps(logs, "RdBu_r", scale, column, "Layer", "Load over the layer's mean")
    bar.set_ticks(np.log(ticks).tolist(), labels=[f"{tick:.2f}" for tick in ticks])
    return _as_url(figure)


def _heat_maps(
    maps: dict[str, np.ndarray], palette: str, scale: Normalize, column: str, row: str, value: str
) -> tuple[Figure, Colorbar]:
    """Draw two, by their titles, side by side and on one scale. column, row, value: labels."""
    figure, colours = Figure((_WIDTH, 3.1)), matplotlib.colormaps[palette].with_extremes(bad="#ccc")
    for left, (title, values) in zip((0.045, 0.49), maps.items(), strict=True):
        axes = figure.add_axes((left, 0.14, 0.405, 0.77))
        axes.set(title=title, xlabel=column)
        image = axes.imshow(values, colours, scale, aspect="auto", interpolation="none")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    figure.axes[0].set_ylabel(row)
    return figure, figure.colorbar(image, figure.add_axes((0.91, 0.14, 0.013, 0.77)), label=value)


def over_time(before: Score, after: Score) -> str:
    figure = Figure((_WIDTH, 2))
    axes = figure.add_axes((0.055, 0.22, 0.84, 0.74))
    starts = np.arange(0, len(before.mean), -(-len(before.mean) // _MOST_POINTS))
    for score, label, colour in ((before, "Before", _RED), (after, "After", _BLUE)):
        pooled = Score(np.add.reduceat(score.mean, starts), np.add.reduceat(score.peak, starts), score.by_rank)
        axes.plot(starts, pooled.along("step"), label=label, color=colour, linewidth=1.2)
    axes.set(xlabel="Step", ylabel="Balancedness", xlim=(0, starts[-1]), ylim=(None, 1.01))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(color="#e4e4e4")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return _as_url(figure)


def trial_phase(phase: str, found: Result) -> str:
    figure = Figure((_WIDTH, 3), layout="constrained")
    for axes, draw in zip(figure.subplots(1, 3), (_history, _sizes, _parts), strict=True):
        draw(axes, found)
        axes.set_title(f"{phase.capitalize()}: {axes.get_title()}")
    return _as_url(figure)


def _history(axes: Axes, found: Result) -> None:
    (pairs, speed_up, low, high), colour = np.transpose(found["history"]), _SIDES[ON][1]
    axes.axhline(1, color="#888", linewidth=0.8)
    axes.vlines(pairs, low, high, colour, alpha=0.4, linewidth=2)
    axes.plot(pairs, speed_up, ".-", color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title="the estimate so far", xlabel="Pairs of blocks", ylabel="Speed over the baseline")


def _sizes(axes: Axes, found: Result) -> None:
    for side, (label, colour) in _SIDES.items():
        tokens, times = np.reshape([(row["tokens"], row[f"{side}_ms"]) for row in found["sizes"]], (-1, 2)).T
        axes.plot(tokens, times, "o-", color=colour, label=label)
    axes.set(title="steps of like size", xlabel="Tokens in a step", ylabel="Milliseconds", xlim=0, ylim=0)
    axes.margins(0.1)
    axes.legend(frameon=False, loc="lower right")


def _parts(axes: Axes, found: Result) -> None:
    """The timed steps are few and differ in size, so only their shares are used, and the lengths are the estimate's."""
    lengths = {BASELINE: 100, ON: 100 / found["speed_up"]}
    timed = {side: parts for side, parts in found["time"].items() if parts}
    left = np.zeros(len(timed))
    for (part, label), colour in zip(PART_TITLES.items(), _PART_COLOURS, strict=True) if timed else ():
        widths = [parts[part] * lengths[side] for side, parts in timed.items()]
        axes.barh([_SIDES[side][0] for side in timed], widths, 0.6, left, color=colour, label=label)
        left += widths
    axes.set(title="where the time goes", xlabel="% of the baseline's step", ylim=(2.4, -0.5))
    if timed:
        axes.legend(frameon=False, loc="lower left", ncols=2, columnspacing=1, fontsize=8)
