"""Which traffic `simulate` fits placements on, and which it replays."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.windows import DECODE, LENGTHS, PHASES, PREFILL
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.inputs import TOKENS_A_RANK, Load
from sglang_ep.simulator.settings import Setup
from sglang_ep.simulator.tokens import guess_note, resembling, tokens_of, with_counts

MIXED = "prefill and decode"
# DeepEP's low-latency mode is usually set up for no more than the first on a rank, and never for more than the second.
_SURELY_DECODE, _SURELY_PREFILL = 256, 1024
# Planning a step takes time in proportion to layers and ranks. This many steps x layers x ranks take a few seconds.
_BUDGET = 2**15
# With tokens: the steps that are scored; the tokens of a layer that are routed in all; and a rank's fewest in a step.
_ROUTED_STEPS, _ROUTED_TOKENS, _LEAST_ROUTED = 64, 2**16, 256
# Drawn steps are much alike, so a few stand for the rest of an interval. Decode's are small, and differ more.
_DRAWN = {PREFILL: 4, DECODE: 16}
# The slots and the table have followed a load after this many steps.
_WARM_UP = {PREFILL: 12, DECODE: 32}
# `incremental` has followed it after about this many, as `LENGTHS` counts them.
_FOLLOWING = 256
# Slots keep their experts from step to step, so steps are sampled in consecutive runs of this length.
_RUN = 16
_PARTS, _MOST_INTERVALS, _MOST_STEPS, _DRAWN_STEPS, _LARGEST_COUNT = 8, 4, 2048, 64, 2**40


class Run(NamedTuple):
    """Consecutive steps that are replayed one by one, int64 [steps, layers, experts].

    weights: [steps] how many steps each stands for; 0 for one that is only there to be planned from.
    places: [steps] the step of the timeline whose placement serves each. lag: the first steps, in which the slots and
    the table catch up. skipped: the steps that are left out before these. earlier: [layers, experts] one of those.
    """

    steps: np.ndarray
    weights: np.ndarray
    places: np.ndarray
    lag: int
    skipped: int
    earlier: np.ndarray


class Traffic:
    """A load, divided into the part to fit on and the part to score.

    warnings: what makes the result less sure. notes: how the load was used. Each timeline may add to both.
    """

    def __init__(
        self,
        load: Load,
        other: Load | None,
        step_tokens: int | None = None,
        max_steps: int | None = None,
        tokens_a_rank: dict[str, int] = TOKENS_A_RANK,
    ) -> None:
        """step_tokens: a rank's, in a step that is drawn or cut from tokens. By default it is `tokens_a_rank`'s."""
        self.step_tokens, self.max_steps, self.load, self.other = step_tokens, max_steps, load, other
        self.tokens_a_rank = dict.fromkeys(PHASES, step_tokens) if step_tokens else tokens_a_rank
        self.fitted, self.later = (load, other) if other else load.halves()
        self.moe_layers = np.flatnonzero(load.is_moe), np.flatnonzero((scored := other or load).is_moe)
        self.held_out, self.notes, self.warnings = len(load.trace.steps) > 1 or load.trace.topk_ids is not None, [], []
        if other:
            shapes = [f"{source.is_moe.sum()} MoE layers of {source.experts} experts" for source in (other, load)]
            if shapes[0] != shapes[1]:
                raise InputError(f"{other.path}: it does not fit: it has {shapes[0]}, and {load.path} has {shapes[1]}")
            self.held_out = not np.array_equal(load.totals[load.is_moe], other.totals[other.is_moe])
            self.notes.append(f"Placements are fitted on {load.path}, and scored on {other.path}.")
        elif self.held_out:
            self.notes.append(f"Placements are fitted on the first half of {load.path}, and scored on the second.")
        if not self.held_out:
            self.warnings.append(
                "There is no held-out data: placements are scored on the traffic that they were fitted on, which "
                "flatters them. Give other traffic with --score, or a load with steps."
            )
        self.has_steps = len(scored.trace.steps) > 1
        if self.has_steps and not 1 <= (highest := self.later.trace.steps.max()) <= _LARGEST_COUNT:
            raise InputError(f"{scored.path}: its steps are not counts of routes, since their highest is {highest:g}")
        if self.has_steps and step_tokens:
            self.warnings.append(f"--step-tokens is not used, since {scored.path} has steps of its own.")

    def guesses(self, model: ModelShape) -> list[str]:
        """Say so, if the tokens have to be drawn for either load."""
        return [note for load in (self.load, self.other) if load for note in guess_note(load, model)][-1:]

    def sizes(self, setup: Setup) -> np.ndarray:
        """Count a rank's tokens in each step that may be scored."""
        if not self.has_steps:
            return np.array([self.tokens_a_rank[setup.phase or PREFILL]])
        routes = self.later.trace.steps[:, self.moe_layers[1][0]].sum(axis=1, dtype=np.float64)
        return routes / setup.hardware.model.top_k / setup.ranks

    def largest_decode(self, setup: Setup) -> float:
        """Return the most tokens of a rank in a step that counts as decode's.

        If the server has counted its prefill steps, they are taken to be the largest.
        """
        if setup.phase:
            return np.inf if setup.phase == DECODE else -1
        scored, top_k = self.other or self.load, setup.hardware.model.top_k
        if not (launch := scored.trace.launch) or launch.prefills is None:
            return _SURELY_DECODE
        routes = np.sort(scored.trace.steps.sum(axis=2, dtype=np.float64).max(axis=1))[::-1]
        return (routes[launch.prefills] + 0.5) / top_k / setup.ranks if launch.prefills < len(routes) else -1

    def in_each_phase(self, setup: Setup) -> list[Setup]:
        """Return the setup in each phase to simulate, which is its own if it has one.

        Otherwise that is the recorded server's; or None, to go by each step's size; or both, if the sizes do not tell.
        """
        if setup.phase:
            return [setup]
        if (launch := self.later.trace.launch) and (launch.phase or launch.prefills is not None):
            return [replace(setup, phase=launch.phase)]
        tokens = self.sizes(setup)
        unclear = tokens[(tokens > _SURELY_DECODE) & (tokens <= _SURELY_PREFILL)].sum() > tokens.sum() / 2
        both = unclear or not (self.has_steps or self.step_tokens)
        return [replace(setup, phase=phase) for phase in PHASES] if both else [setup]


class Timeline:
    """The steps to replay on one number of ranks. Their layers are the load's MoE layers, or a few of those.

    fitted, later: the loads, with those layers. tokens: a rank's, in the median step.
    routes_tokens: prefill's steps have tokens. drawn: the steps are drawn from totals. runs: those to score.
    length: the steps that are served, in whole intervals. followed: the first of them, which none may pass over.
    """

    def __init__(self, traffic: Traffic, setup: Setup, tokens_matter: bool) -> None:
        """tokens_matter: prefill's steps need tokens, and then only `setup.max_layers` layers stand for all."""
        model, ranks, interval = setup.hardware.model, setup.ranks, setup.rebalance_interval
        self._traffic, self._model, self._ranks = traffic, model, ranks
        sizes, limit = traffic.sizes(setup), traffic.largest_decode(setup)
        self._decode_routes, self.tokens = limit * ranks * model.top_k, round(float(np.median(sizes)))
        self._usual_phase = PREFILL if self.tokens > limit else DECODE
        self.routes_tokens, count = bool(tokens_matter and sizes.max() > limit), len(traffic.moe_layers[0])
        few = min(setup.max_layers, count) if self.routes_tokens else count
        chosen = ((np.arange(few) + 0.5) * count // few).astype(int)
        self.fitted = traffic.fitted.with_layers(traffic.moe_layers[0][chosen])
        self.later = traffic.later.with_layers(traffic.moe_layers[1][chosen])

        size, path = self.tokens * ranks, traffic.later.path
        self._steps, self.stride = self.later.steps(size), max(interval // _PARTS, 1)
        self.drawn = len(self._steps) == 1 and not traffic.has_steps
        if self.drawn:
            self.length, self.followed = interval * (1 + traffic.held_out), _FOLLOWING // LENGTHS[self._usual_phase]
            self.runs = self._draw(interval)
            traffic.warnings.append(
                f"{path} has only totals, or too few tokens for steps, so steps are drawn from it at random, each of "
                f"{self.tokens:,} tokens a rank in {self._usual_phase} (--step-tokens). Real steps differ more, which "
                "favours balancing each batch."
            )
            return
        recorded, self._steps = len(self._steps), self._steps[: min(_MOST_INTERVALS * interval, _MOST_STEPS)]
        self.length, self.followed = -(-len(self._steps) // interval) * interval, len(self._steps)
        self.runs = self._sample(interval, self.fitted.steps(size))
        if not traffic.has_steps:
            traffic.notes.append(f"{path} was cut into steps of {self.tokens:,} tokens a rank (--step-tokens).")
        if len(self.scored) < recorded:
            traffic.notes.append(f"{len(self.scored)} of {recorded:,} steps are scored, in runs (--max-steps).")

    def phase_of(self, step: np.ndarray) -> str:
        return PREFILL if step.sum(axis=1).max() > self._decode_routes else DECODE

    @cached_property
    def scored(self) -> list[np.ndarray]:
        return [step for run in self.runs for step in run.steps[run.weights > 0]]

    @cached_property
    def weights(self) -> np.ndarray:
        """How many steps each scored one stands for."""
        return np.concatenate([run.weights[run.weights > 0] for run in self.runs])

    @property
    def phase(self) -> str:
        phases = set(map(self.phase_of, self.scored))
        return phases.pop() if len(phases) == 1 else MIXED

    def step(self, place: int) -> np.ndarray:
        """Return a step's counts, [layers, experts]. A load that has run out starts again."""
        return _whole(self._steps[place % len(self._steps)])

    def routes(self, start: int, stop: int) -> np.ndarray:
        """Add up some steps' counts. Past a load's end, each of its parts in turn stands for a stride of steps."""
        if self.drawn:
            mean = self._shares(self.later) * self._steps[0].sum(axis=1, keepdims=True)
        else:
            parts = np.array_split(self._steps, min(_PARTS, len(self._steps)))
            own = self._steps[start:stop] if start < len(self._steps) else parts[start // self.stride % len(parts)]
            mean = own.mean(axis=0, dtype=np.float64)
        return _whole(mean * (stop - start))

    def own_tokens(self, place: int) -> np.ndarray | None:
        """Return a step's tokens, [layers, ranks, tokens, top_k], if it was cut from the load's."""
        if not (self.routes_tokens and self._is_cut):
            return None
        size, ids = self.tokens * self._ranks, self.later.trace.topk_ids
        assert ids is not None
        own = ids[place % len(self._steps) * size :][:size].astype(np.int16)
        return own.swapaxes(0, 1).reshape(ids.shape[1], self._ranks, self.tokens, -1)

    @cached_property
    def sample(self) -> dict[int, np.ndarray]:
        """What a server's sample would hold, where the steps have no tokens of their own. These are never scored."""
        layers = range(len(self.fitted.totals) * (self.routes_tokens and not self._is_cut))
        return {layer: self._pools[layer][0] for layer in layers}

    @cached_property
    def batches(self) -> list[list[np.ndarray | None]]:
        """By run and step, the tokens to route, as `Replay.step` takes them; None for a step that needs none."""
        rng, found = np.random.default_rng(0), []
        for run in self.runs:
            each = zip(run.steps, run.weights, run.places.tolist(), strict=True)
            found.append([self._batches(*step, rng) for step in each])
        return found

    def _batches(self, counts: np.ndarray, weight: float, place: int, rng: np.random.Generator) -> np.ndarray | None:
        """A step gets tokens by its weight. Fewer than it had stand for all, and have the same share of each expert."""
        own, ranks = self.own_tokens(place) if place >= 0 else None, self._ranks
        if not self.routes_tokens or self.phase_of(counts) != PREFILL or (own is None and not weight):
            return None
        size = int(max(_ROUTED_TOKENS * weight / self.weights.sum() / ranks, _LEAST_ROUTED))
        if own is None:
            size = min(size, max(int(counts.sum(axis=1).max()) // self._model.top_k // ranks, 1))
            ids = [
                resembling(pool, routes, size * ranks, rng)
                for (_, pool), routes in zip(self._pools, counts, strict=True)
            ]
        elif size >= self.tokens:
            return own
        else:
            ids = list(own[:, :, np.arange(size) * self.tokens // size])
        matched = [with_counts(layer, routes, rng) for layer, routes in zip(ids, counts, strict=True)]
        return np.stack(matched).reshape(len(counts), ranks, size, -1).astype(np.int16)

    @property
    def _is_cut(self) -> bool:
        return not (self.drawn or self._traffic.has_steps)

    @cached_property
    def _pools(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """By layer, some of the later tokens to plan from, and others to score."""
        pools = []
        for layer in range(len(self.later.totals)):
            first, second = (tokens_of(self.later, layer, self._model, seed) for seed in (1, 2))
            pools.append((first[::2], first[1::2]) if np.array_equal(first, second) else (first, second))
        return pools

    @staticmethod
    def _shares(load: Load) -> np.ndarray:
        return np.asarray((load.totals + 1e-9) / (load.totals + 1e-9).sum(axis=1, keepdims=True))

    def _draw(self, interval: int) -> list[Run]:
        """Draw steps from totals. If the traffic has changed, those in which the server catches up are scored too."""
        rng, phase, held_out = np.random.default_rng(0), self._usual_phase, self._traffic.held_out
        routes, lag = self.tokens * self._ranks * self._model.top_k, _WARM_UP[phase]
        earlier, shares = self._shares(self.fitted), self._shares(self.later)
        settled = max(min(self._traffic.max_steps or _DRAWN[phase], _DRAWN[DECODE]) // (1 + held_out), 1)
        self._steps = rng.multinomial(routes, shares, (_DRAWN_STEPS, len(shares)))

        def run(before: np.ndarray, skipped: int, stands_for: int, place: int) -> Run:
            weights = np.repeat([held_out, max((stands_for - lag) / settled, 1)], [lag, settled])
            steps = rng.multinomial(routes, shares, (len(weights), len(shares)))
            return Run(steps, weights, np.full(len(steps), place), lag, skipped, rng.multinomial(routes, before))

        if not held_out:
            return [run(earlier, interval, interval, 0)]
        # The old placement serves the new traffic until `incremental` has followed it, and SGLang's for an interval.
        early = min(self.followed, interval // 4)
        rest = run(shares, early, interval - early, (early + interval) // 2)
        return [run(earlier, interval, early, 0), rest, run(shares, interval, interval, interval * 3 // 2)]

    def _sample(self, interval: int, fitted: np.ndarray) -> list[Run]:
        """Take the recorded steps in runs, each with some before it to warm up on. fitted: the steps before all."""
        (count, layers, _), warm_up, runs = self._steps.shape, _WARM_UP[self._usual_phase], []
        usual = _ROUTED_STEPS if self.routes_tokens else max(_BUDGET // (layers * self._ranks), _RUN)
        wanted, chosen = min(self._traffic.max_steps or usual, count), np.arange(count)
        if count > wanted:
            parts = np.array_split(np.arange(wanted), max(-(-wanted // _RUN), min(count // interval, wanted)))
            skipped = (count - wanted) * (np.arange(len(parts)) + 0.5) / len(parts)
            chosen = np.concatenate([part + int(skip) for part, skip in zip(parts, skipped, strict=True)])
        # A load with only totals has no real steps to warm up on.
        replayed = first = -len(fitted) if len(fitted) > 1 else 0
        for span in np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1):
            places = np.arange(max(span[0] - warm_up, first), span[-1] + 1)
            steps = _whole(np.concatenate((fitted[places[places < 0]], self._steps[places[places >= 0]])))
            lag, skipped_steps = len(places) - len(span), max(int(places[0]) - replayed, 0)
            runs.append(Run(steps, (places >= span[0]) * 1.0, places, lag, skipped_steps, steps[0]))
            replayed = int(span[-1]) + 1
        return runs


def _whole(counts: np.ndarray) -> np.ndarray:
    return np.rint(counts.astype(np.float64)).clip(max=_LARGEST_COUNT).astype(np.int64)
