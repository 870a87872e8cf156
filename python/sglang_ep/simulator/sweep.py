"""List the settings that plain SGLang and we offer for a deployment, and score each."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

from sglang_ep.balancing.windows import DECODE
from sglang_ep.config import BALANCED, MOONEP, EpConfig
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.methods import Comparison
from sglang_ep.simulator.settings import LP, METHODS, Result, Setting

_MOST_ROWS = 4
# Slots a rank, and whether the layers share them.
_SLOTS = ((1, False), (2, False), (2, True), (4, True))


class Limits(NamedTuple):
    """What the user has fixed. dispatch: SGLang's. rule: MoonEP's own rule is scored too, though no server runs it."""

    redundant: int | None = None
    slots: int | None = None
    dispatch: str | None = None
    rule: bool = False


def usual_redundant(experts: int, ranks: int, given: int | None) -> int:
    wanted = experts // 8 if given is None else given
    return wanted + -(experts + wanted) % ranks


def sweep(comparison: Comparison, limits: Limits, advance: Callable[[float], None]) -> dict[Setting, Result]:
    """Return the figures of every setting tried."""
    named, present = _named(comparison, limits), comparison.setup.server.present
    fitting = [each for each in _swept(comparison, limits, named) if comparison.memory(each)["fits"] is not False]
    settings = list(dict.fromkeys([*named.values(), *([present] if present else []), *fitting]))
    # This also draws the tokens, before several threads need them.
    usual_ms = comparison.score(named["eplb"])["estimated_ms_per_step"]
    if share := comparison.moe_share:
        comparison.rest_ms = usual_ms * (1 - share) / share
    # Settings that have the same placements share a thread, so that those are planned once. The slowest begin.
    alike: dict[Setting, list[Setting]] = {}
    for setting in sorted(settings, key=lambda setting: (setting.plain, -setting.slots)):
        alike.setdefault(comparison.placed_as(setting), []).append(setting)

    def score(group: list[Setting]) -> dict[Setting, Result]:
        rows = {setting: comparison.score(setting) for setting in group}
        advance(1 / len(alike))
        return rows

    # The compiled planners release the GIL.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        rows = {setting: row for some in pool.map(score, alike.values()) for setting, row in some.items()}
    return {setting: rows[setting] for setting in settings}


def _named(comparison: Comparison, limits: Limits) -> dict[str, Setting]:
    """Give each method its usual setting, which is scored whether it fits or not."""
    setup, experts = comparison.setup, comparison.experts
    usual, least = usual_redundant(experts, setup.ranks, limits.redundant), -experts % setup.ranks
    # A server allows no more prefetch slots than there are experts.
    slots = min(EpConfig.moonep_prefetch_slots if limits.slots is None else limits.slots, experts)
    offered = {"rule": limits.rule, MOONEP: setup.server.takes_slots}
    return {
        name: Setting(
            name,
            least if method.placement == "in order" else usual,
            slots * (method.dispatch == MOONEP),
            chosen_dispatch="" if method.dispatch else _dispatches(comparison, limits, usual)[0],
            hierarchical=setup.keeps_groups and method.placement != "in order",
            waterfill=method.dispatch in (BALANCED, MOONEP) and _fills(comparison, plain=False),
        )
        for name, method in METHODS.items()
        if offered.get(method.dispatch, True)
    }


def _swept(comparison: Comparison, limits: Limits, named: dict[str, Setting]) -> list[Setting]:
    setup, experts = comparison.setup, comparison.experts
    counts = [named["eplb"].redundant]
    if limits.redundant is None:
        rows = range(min(_MOST_ROWS, experts // setup.ranks) + 1)
        counts += [named["none"].redundant + row * setup.ranks for row in rows]
        counts += [setup.server.present.redundant] if setup.server.present else []
    kinds = {setup.keeps_groups, bool(setup.groups)}
    fillings = {False, _fills(comparison, plain=True)}

    settings = [named["none"]._replace(waterfill=fills) for fills in fillings]
    for count in sorted(set(counts)):
        settings.append(named["balanced"]._replace(redundant=count))
        settings += [
            Setting("eplb", count, chosen_dispatch=dispatch, hierarchical=kind, waterfill=fills)
            for kind, dispatch, fills in product(kinds, _dispatches(comparison, limits, count), fillings)
        ]
    if moonep := named.get("incremental_moonep"):
        count = named["none"].redundant if limits.redundant is None else moonep.redundant
        sizes = _SLOTS if limits.slots is None else [(moonep.slots, shared) for shared in (False, True) if moonep.slots]
        settings += [
            moonep._replace(redundant=count, slots=slots, shared=shared)
            for slots, shared in sizes
            if slots <= experts and not (shared and comparison.timeline.phase == DECODE)
        ]
    return settings


def _dispatches(comparison: Comparison, limits: Limits, redundant: int) -> list[str]:
    """Those of SGLang's that may differ here, its default first."""
    hardware, all_to_all = comparison.setup.hardware, comparison.setup.server.backend != "none"
    solves = hardware.known and hardware.model.runs_lplb and hardware.gpu is not None and all_to_all
    offered = [limits.dispatch] if limits.dispatch else [STATIC] * all_to_all + [DYNAMIC] + [LP] * solves
    return offered if redundant else offered[:1]


def _fills(comparison: Comparison, plain: bool) -> bool:
    """Ours is on wherever it can be, since a token's own rank stays among its choices. `exact` has none."""
    setup = comparison.setup
    return comparison.timeline.phase != DECODE and setup.offers_waterfill(plain) and (plain or not setup.exact)
