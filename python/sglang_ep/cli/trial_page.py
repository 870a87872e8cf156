"""`sglang-ep trial`'s page."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sglang_ep.balancing.windows import PHASES
from sglang_ep.cli.pages import STYLE, WIDTH, as_url, write_html
from sglang_ep.cli.terminal import Result
from sglang_ep.cli.time_text import CLIENT_COLUMNS, PART_TITLES, client_rows, describe_costs
from sglang_ep.cli.trial import summary
from sglang_ep.config import BASELINE, ON, flag

_SIDES = {BASELINE: ("Baseline", "#b2182b"), ON: ("sglang-ep", "#2166ac")}
_PART_COLOURS = ("#1b7837", "#d6604d", "#f1a340", "#ccc")


def write_page(path: Path, result: Result) -> None:
    shown = {"phases": PHASES, "summary": summary, "costs": describe_costs, "draw": _draw, "flag": flag}
    shown |= {"columns": CLIENT_COLUMNS, "client_rows": client_rows}
    write_html(path, "trial.html.jinja", servers=result.get("servers", [result]), **shown)


def _draw(phase: str, found: Result) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure((WIDTH, 3), layout="constrained")
        for axes, draw in zip(figure.subplots(1, 3), (_history, _sizes, _parts), strict=True):
            draw(axes, found)
            axes.set_title(f"{phase.capitalize()}: {axes.get_title()}")
        return as_url(figure)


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
