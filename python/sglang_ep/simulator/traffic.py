"""Which traffic `simulate` fits placements on, and which it replays."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.carrying import LAYERS, LayerTokens
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.tokens import guess_note, halves_of, tokens_of

MIXED = "prefill and decode"
TOKENS_A_RANK = {PREFILL: 4096, DECODE: 128}
# DeepEP's low-latency mode is usually set up for no more than the first on a rank, and never for more than the second.
_SURELY_DECODE, _SURELY_PREFILL = 256, 1024
# Planning a step takes time in proportion to layers and ranks. This many steps x layers x ranks take a few seconds.
_BUDGET = 2**15
# Drawn steps are much alike, so a few stand for the rest of an interval. Decode's are small, and differ more.
_DRAWN = {PREFILL: 4, DECODE: 16}
# The slots and the table have followed a load after this many steps.
_WARM_UP = {PREFILL: 12, DECODE: 32}
# The part of an interval that the first steps after a change stand for.
_EARLY = 0.25
# Slots keep their experts from step to step, so steps are sampled in consecutive runs of this length.
_RUN = 16
_WINDOW_PARTS, _MOST_PERIODS = 8, 4
_LARGEST_COUNT = 2**40


class Run(NamedTuple):
    """Consecutive steps that are replayed one by one, int64 [steps, MoE layers, experts].

    weights: [steps] how many steps each stands for; 0 for one that is only there to be planned from.
    skipped: the steps that are left out before these. earlier: [MoE layers, experts] the routes of one of those.
    """

    steps: np.ndarray
    weights: np.ndarray
    skipped: int
    earlier: np.ndarray


class Period(NamedTuple):
    """From one rebalance to the next. window: [parts, MoE layers, experts] what that sees, in so many steps."""

    runs: list[Run]
    window: np.ndarray
    window_steps: int


@dataclass(frozen=True)
class Timeline:
    """The steps to replay on one number of ranks.

    decode_routes: a step with no more routes in a layer is decode's. tokens: a rank's, in the median step.
    """

    periods: list[Period]
    decode_routes: float
    tokens: int

    def phase_of(self, step: np.ndarray) -> str:
        return PREFILL if step.sum(axis=1).max() > self.decode_routes else DECODE

    @cached_property
    def scored(self) -> list[np.ndarray]:
        return [step for period in self.periods for run in period.runs for step in run.steps[run.weights > 0]]

    @cached_property
    def weights(self) -> np.ndarray:
        """How many steps each scored one stands for."""
        return np.concatenate([run.weights[run.weights > 0] for period in self.periods for run in period.runs])

    @property
    def phase(self) -> str:
        phases = set(map(self.phase_of, self.scored))
        return phases.pop() if len(phases) == 1 else MIXED


class Traffic:
    """A load, divided into the steps to fit on and the steps to score.

    fitted, later: [steps, layers, experts]. They are views, with the dense layers still in them.
    warnings: what makes the result less sure. notes: how the load was used.
    """

    def __init__(
        self,
        load: Load,
        other: Load | None,
        step_tokens: int | None,
        max_steps: int | None,
        tokens_a_rank: dict[str, int] = TOKENS_A_RANK,
    ) -> None:
        """tokens_a_rank: by phase, in a step that is drawn from totals, if `step_tokens` is not given."""
        self._tokens_a_rank = tokens_a_rank
        self._step_tokens, self._max_steps, self._loads = step_tokens, max_steps, (load, other)
        self.fitted, self.notes = load.steps(step_tokens)
        self.is_moe = self._later_is_moe = load.is_moe
        self.per_step = len(self.fitted) > 1
        # Tokens that were cut into steps of our choosing do not show a phase.
        self._sized = bool(step_tokens) or (other or load).trace.counts.ndim == 3
        if other:
            shapes = [f"{source.is_moe.sum()} MoE layers of {source.experts} experts" for source in (other, load)]
            if shapes[0] != shapes[1]:
                raise InputError(f"{other.path}: it does not fit: it has {shapes[0]}, and {load.path} has {shapes[1]}")
            self.later, cut = other.steps(step_tokens)
            self._later_is_moe, self.per_step = other.is_moe, len(self.later) > 1
            self.held_out = not np.array_equal(load.totals[load.is_moe], other.totals[other.is_moe])
            self.notes += [*cut, f"Placements are fitted on {load.path}, and scored on {other.path}."]
        elif self.per_step:
            self.fitted, self.later = np.array_split(self.fitted, 2)
            self.held_out = True
            earlier, later = len(self.fitted), len(self.later)
            self.notes.append(
                f"Placements are fitted on the first {earlier:,} steps, and scored on the other {later:,}."
            )
        else:
            self.later, self.held_out = self.fitted, False

        scored = other or load
        if self.per_step and not 1 <= self.later.max() <= _LARGEST_COUNT:
            raise InputError(
                f"{scored.path}: its steps are not counts of routes, since their highest is {self.later.max():g}"
            )
        self.warnings: list[str] = []
        if not self.held_out:
            self.warnings.append(
                "There is no held-out data: placements are scored on the traffic that they were fitted on, which "
                "flatters them. Give other traffic with --score, or a load with steps."
            )
        if not self.per_step:
            sizes = "{prefill:,} tokens a rank in prefill and {decode} in decode".format_map(tokens_a_rank)
            self.warnings.append(
                f"{scored.path} has only totals, so its steps are drawn from them at random, each of "
                f"{f'{step_tokens:,} tokens' if step_tokens else sizes} (--step-tokens). Real steps differ more, which "
                "favours balancing each batch."
            )
            if self.held_out:
                self.notes.append(
                    "The new traffic is served for one interval, then rebalanced for, then served for one more."
                )
        elif step_tokens and scored.trace.topk_ids is None:
            self.warnings.append(f"--step-tokens is not used, since {scored.path} has steps of its own.")

    def layer_tokens(self, model: ModelShape) -> list[LayerTokens]:
        """Take a few layers' tokens to fit on and to score. They are of the traffic that is served in the end."""
        load, other = self._loads
        scored, found = other or load, []
        count = int(scored.is_moe.sum())
        for index in np.unique((np.arange(LAYERS) + 0.5) * count // LAYERS).astype(int).tolist():
            layer = int(np.flatnonzero(scored.is_moe)[index])
            if other and self.per_step:
                first = int(np.flatnonzero(load.is_moe)[index])
                tokens = tokens_of(load, first, model), tokens_of(other, layer, model, 1)
                found.append(LayerTokens(index, load.trace.steps[:, first], *tokens))
            else:
                found.append(LayerTokens(index, scored.trace.steps[:, layer], *halves_of(scored, layer, model)))
        return found

    def guesses(self, model: ModelShape) -> list[str]:
        """Say so, if the tokens have to be drawn for either load."""
        return [note for load in self._loads if load for note in guess_note(load, model)][-1:]

    def phases(self, ranks: int, top_k: int) -> tuple[str | None, ...]:
        """Say which phases to simulate.

        If none is given: both where the load does not show it, or else None, to go by each step's size.
        """
        if not self._sized or not (self.per_step or self._step_tokens):
            return PHASES
        tokens = self._tokens(top_k) / ranks if self.per_step else np.array([(self._step_tokens or 0) / ranks])
        unclear = (tokens > _SURELY_DECODE) & (tokens <= _SURELY_PREFILL)
        return PHASES if tokens[unclear].sum() > tokens.sum() / 2 else (None,)

    def timeline(self, ranks: int, top_k: int, interval: int, phase: str | None) -> Timeline:
        limit = {None: _SURELY_DECODE * ranks * top_k, PREFILL: -1, DECODE: np.inf}[phase]
        if self.per_step:
            tokens = float(np.median(self._tokens(top_k)))
            periods = self._recorded(ranks, interval, _WARM_UP[PREFILL if tokens * top_k > limit else DECODE])
        else:
            tokens = self._step_tokens or self._tokens_a_rank[phase or PREFILL] * ranks
            periods = self._drawn(int(tokens) * top_k, interval, PREFILL if tokens * top_k > limit else DECODE)
        return Timeline(periods, limit, round(tokens / ranks))

    def _tokens(self, top_k: int) -> np.ndarray:
        """Count each step's tokens."""
        return self.later[:, self._later_is_moe.argmax()].sum(axis=1, dtype=np.float64) / top_k

    def _drawn(self, routes: int, interval: int, phase: str) -> list[Period]:
        """Draw steps from totals. If the traffic has changed, those in which the server catches up are scored too."""
        rng, periods, warm_up = np.random.default_rng(0), [], _WARM_UP[phase]
        earlier, shares = (
            totals / totals.sum(axis=1, keepdims=True)
            for totals in (
                self.fitted.sum(axis=0, dtype=np.float64)[self.is_moe],
                self.later[0, self._later_is_moe].astype(np.float64),
            )
        )
        settled = max(min(self._max_steps or _DRAWN[phase], _DRAWN[DECODE]) // (1 + self.held_out), 1)

        def run(before: np.ndarray, skipped: int, stands_for: float) -> Run:
            weights = np.repeat([self.held_out, max((stands_for - warm_up) / settled, 1)], [warm_up, settled])
            steps = rng.multinomial(routes, shares, (len(weights), len(shares)))
            return Run(steps, weights, skipped, rng.multinomial(routes, before))

        for before in (earlier, shares)[: 1 + self.held_out]:
            # More copies repay their cost once a load has lasted, so a changed one is replayed early and again later.
            early = int(interval * _EARLY * self.held_out)
            runs = [run(before, interval, early or interval)] + [run(shares, early, interval - early)] * bool(early)
            window = rng.multinomial(min(routes * interval, _LARGEST_COUNT), shares, (1, len(shares)))
            periods.append(Period(runs, window, interval))
        return periods

    def _recorded(self, ranks: int, interval: int, warm_up: int) -> list[Period]:
        """Sample the steps in runs. A load of many intervals has only its first few replayed."""
        later, periods = self.later[: _MOST_PERIODS * interval], []
        # The steps that were fitted come before the first, if they are real ones.
        replayed = -len(self.fitted) if len(self.fitted) > 1 else 0
        wanted = min(self._max_steps or max(_BUDGET // (int(self.is_moe.sum()) * ranks), _RUN), len(later))
        chosen = np.arange(len(later))
        if len(later) > wanted:
            runs = np.array_split(np.arange(wanted), max(-(-wanted // _RUN), min(len(later) // interval, wanted)))
            skipped = (len(later) - wanted) * (np.arange(len(runs)) + 0.5) / len(runs)
            chosen = np.concatenate([run + int(skip) for run, skip in zip(runs, skipped, strict=True)])
        for start in range(0, len(later), interval):
            own, recent = chosen[(chosen >= start) & (chosen < start + interval)], later[start : start + interval]
            spans = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1) if len(own) else []
            parts = [
                part.sum(axis=0, dtype=np.float64) for part in np.array_split(recent, min(_WINDOW_PARTS, len(recent)))
            ]
            runs = []
            for span in spans:
                runs.append(self._run(int(span[0]), int(span[-1]) + 1, warm_up, replayed))
                replayed = int(span[-1]) + 1
            periods.append(Period(runs, _whole(np.stack(parts)[:, self._later_is_moe]), len(recent)))
        return periods

    def _run(self, start: int, stop: int, warm_up: int, replayed: int) -> Run:
        """Cut out some steps, with those before them to warm up on. replayed: where the last run ended."""
        own = self.later[max(start - warm_up, 0) : stop][:, self._later_is_moe]
        # A load with only totals has no real steps to warm up on.
        missing = max(warm_up - start, 0) if len(self.fitted) > 1 else 0
        steps = np.concatenate((self.fitted[len(self.fitted) - min(missing, len(self.fitted)) :][:, self.is_moe], own))
        steps, unscored = _whole(steps), len(steps) - (stop - start)
        return Run(steps, (np.arange(len(steps)) >= unscored) * 1.0, max(start - unscored - replayed, 0), steps[0])


def _whole(counts: np.ndarray) -> np.ndarray:
    return np.rint(counts.astype(np.float64)).clip(max=_LARGEST_COUNT).astype(np.int64)
