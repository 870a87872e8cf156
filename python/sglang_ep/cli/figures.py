"""The report's pictures, as SVG data URLs. No text from a user's file goes into them."""

from operator import itemgetter

import matplotlib
import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sglang_ep.cli.pages import STYLE, WIDTH, as_url
from sglang_ep.cli.simulate_text import frontier
from sglang_ep.cli.terminal import Result
from sglang_ep.simulator.planned import Score

_MOST_POINTS, _MOST_LABELLED = 1000, 8
# The colours run from 1/n to n times the mean, for the least of these that covers nearly all cells.
_SPANS = (1.1, 1.25, 1.5, 2, 4, 8, 16)
_GAIN = ("extra_gb_per_rank", "speed_up_over_eplb")
# By whether the settings are plain SGLang's.
_SERIES = {True: ("#b2182b", "s", "Plain SGLang"), False: ("#2166ac", "o", "sglang-ep")}


def over_mean(loads: np.ndarray) -> np.ndarray:
    """loads: [layers, columns]. A layer with none is NaN."""
    mean = loads.mean(axis=1, keepdims=True)
    return np.divide(loads, mean, out=np.full(loads.shape, np.nan), where=mean > 0)


def draw_all(totals: np.ndarray, placement: np.ndarray, before: Score, after: Score) -> dict[str, str]:
    """totals: [layers, experts]; placement: [layers, slots], the one after."""
    replicas = np.stack([np.bincount(row, minlength=totals.shape[1]) for row in placement])
    with matplotlib.rc_context(STYLE):
        by_expert = over_mean(totals)
        pictures = {
            "ranks": _heat_maps("Rank", {"Before": over_mean(before.by_rank), "After": over_mean(after.by_rank)}),
            "experts": _heat_maps(
                "Expert", {"Before: each expert": by_expert, "After: each of its replicas": by_expert / replicas}
            ),
        }
        if len(before.mean) > 1:
            pictures["time"] = _over_time(before, after)
    return pictures


def gain_for_memory(layout: Result) -> str:
    """Draw each side's best settings that fit. layout: one of `simulate`'s."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((WIDTH, 2.9))
        axes = figure.add_axes((0.065, 0.17, 0.7, 0.79))
        axes.axhline(1, color="#888", linewidth=0.8)
        for plain, (colour, marker, label) in _SERIES.items():
            points = np.reshape([itemgetter(*_GAIN)(row) for row in frontier(layout, plain)], (-1, 2))
            axes.plot(*points.T, marker=marker, color=colour, label=label, linewidth=1.2)
        if best := layout["advice"]["setting"]:
            axes.plot(
                *itemgetter(*_GAIN)(best), "o", markersize=15, fillstyle="none", color="black", label="Recommended"
            )
        axes.set(xlabel="Extra memory on each rank, in GB", ylabel="MoE speed over SGLang's best")
        axes.margins(y=0.12)
        axes.grid(color="#e4e4e4")
        axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False, labelspacing=1)
        return as_url(figure)


def links(unit: str, before: np.ndarray, after: np.ndarray) -> str:
    """Draw the part of each unit's tokens that crosses to each other. before, after: [units, units]."""
    own = np.eye(len(before), dtype=np.bool_)
    shares = {title: np.where(own, np.nan, sent * 100) for title, sent in (("Before", before), ("After", after))}
    highest = max(np.nan_to_num(values).max() for values in shares.values()) or 1
    with matplotlib.rc_context(STYLE):
        figure, colours = Figure((WIDTH, 3.1)), matplotlib.colormaps["Oranges"].with_extremes(bad="#ccc")
        for left, (title, values) in zip((0.045, 0.49), shares.items(), strict=True):
            axes = figure.add_axes((left, 0.14, 0.405, 0.77))
            axes.set(title=title, xlabel=f"To {unit.lower()}")
            image = axes.imshow(values, colours, Normalize(0, highest), aspect="auto", interpolation="none")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
            for source, target in np.argwhere(~own) if len(own) <= _MOST_LABELLED else ():
                share = values[source, target]
                colour = "white" if share > 0.6 * highest else "black"
                axes.text(target, source, f"{share:.0f}%", ha="center", va="center", color=colour)
        figure.axes[0].set_ylabel(f"From {unit.lower()}")
        figure.colorbar(image, figure.add_axes((0.91, 0.14, 0.013, 0.77)), label="Part of the sender's tokens, in %")
        return as_url(figure)


def _heat_maps(column: str, ratios: dict[str, np.ndarray]) -> str:
    """ratios: [layers, columns] of each title, on one scale."""
    reach = max(np.nanquantile(values, 0.995) for values in ratios.values())
    span = next((span for span in _SPANS if span >= reach), _SPANS[-1])
    figure, scale = Figure((WIDTH, 3.1)), Normalize(-np.log(span), np.log(span))
    colours = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#ccc")
    for left, (title, values) in zip((0.045, 0.49), ratios.items(), strict=True):
        axes = figure.add_axes((left, 0.14, 0.405, 0.77))
        axes.set(title=title, xlabel=column)
        image = axes.imshow(np.log(values.clip(1 / span, span)), colours, scale, aspect="auto", interpolation="none")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    figure.axes[0].set_ylabel("Layer")
    bar = figure.colorbar(image, figure.add_axes((0.91, 0.14, 0.013, 0.77)), label="Load over the layer's mean")
    ticks = span ** np.linspace(-1, 1, 5)
    bar.set_ticks(np.log(ticks).tolist(), labels=[f"{tick:.2f}" for tick in ticks])
    return as_url(figure)


def _over_time(before: Score, after: Score) -> str:
    figure = Figure((WIDTH, 2))
    axes = figure.add_axes((0.055, 0.22, 0.84, 0.74))
    starts = np.arange(0, len(before.mean), -(-len(before.mean) // _MOST_POINTS))
    for score, label, colour in ((before, "Before", "#b2182b"), (after, "After", "#2166ac")):
        pooled = Score(np.add.reduceat(score.mean, starts), np.add.reduceat(score.peak, starts), score.by_rank)
        axes.plot(starts, pooled.along("step"), label=label, color=colour, linewidth=1.2)
    axes.set(xlabel="Step", ylabel="Balancedness", xlim=(0, starts[-1]), ylim=(None, 1.01))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(color="#e4e4e4")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return as_url(figure)
