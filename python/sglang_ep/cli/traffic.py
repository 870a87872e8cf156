"""Which traffic `simulate` fits placements on, and which it scores them on."""

from dataclasses import dataclass

import numpy as np

from sglang_ep.cli.inputs import Load
from sglang_ep.cli.terminal import CommandError

_TOKENS_A_RANK = 4096
# Planning a step takes time in proportion to layers and ranks. This many steps x layers x ranks take a few seconds.
_BUDGET = 2**16
# Drawn steps are much alike, so few are needed.
_LEAST_DRAWN, _MOST_DRAWN = 4, 16
# Simulated prefetch slots start empty, unlike a running server's, so this many steps fill them before scoring.
_WARM_UP_STEPS = 8
# Slots keep their experts from step to step, so steps are sampled in consecutive runs of this length.
_RUN = 16
_WINDOW_PARTS = 8
_LARGEST_COUNT = 2**40


@dataclass(frozen=True)
class Replay:
    """All are int64 [steps, MoE layers, experts].

    warm_up: run before `scored`, and not counted. window: what the next rebalance would see, of `window_steps` steps.
    """

    warm_up: np.ndarray
    scored: np.ndarray
    window: np.ndarray
    window_steps: int


class Traffic:
    """fitted, later: [steps, layers, experts]. They are views, with the dense layers still in them."""

    def __init__(self, load: Load, other: Load | None, step_tokens: int | None, max_steps: int | None) -> None:
        self._step_tokens, self._max_steps = step_tokens, max_steps
        self.fitted, self.notes = load.steps(step_tokens)
        self.is_moe = self._later_is_moe = load.is_moe
        self.per_step = len(self.fitted) > 1
        if other:
            shapes = [f"{source.is_moe.sum()} MoE layers of {source.experts} experts" for source in (other, load)]
            if shapes[0] != shapes[1]:
                raise CommandError(
                    f"{other.path}: it does not fit: it has {shapes[0]}, and {load.path} has {shapes[1]}"
                )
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
            raise CommandError(
                f"{scored.path}: its steps are not counts of routes, since their highest is {self.later.max():g}"
            )
        if not self.held_out:
            self.notes.append(
                "There is no held-out data: placements are scored on the traffic that they were fitted on, which "
                "flatters them. Give other traffic with --score, or a load with steps."
            )
        if not self.per_step:
            size = f"{step_tokens:,} tokens" if step_tokens else f"{_TOKENS_A_RANK:,} tokens a rank, as in prefill"
            self.notes.append(
                f"{scored.path} has only totals, so its steps are drawn from them at random, each of {size} "
                "(--step-tokens). Real steps differ more, which favours balancing each batch."
            )
        elif step_tokens and scored.trace.topk_ids is None:
            self.notes.append(f"--step-tokens is not used, since {scored.path} has steps of its own.")

    def steps_scored(self, ranks: int) -> int:
        affordable = _BUDGET // (int(self.is_moe.sum()) * ranks)
        if self.per_step:
            return min(self._max_steps or max(affordable, _RUN), len(self.later))
        return min(self._max_steps or max(affordable // 4, _LEAST_DRAWN), _MOST_DRAWN)

    def replay(self, ranks: int, top_k: int, interval: int) -> Replay:
        if self.per_step:
            return self._recorded(self.steps_scored(ranks), interval)
        totals = self.later[0, self._later_is_moe].astype(np.float64)
        shares, routes = (
            totals / totals.sum(axis=1, keepdims=True),
            (self._step_tokens or _TOKENS_A_RANK * ranks) * top_k,
        )
        rng, steps = np.random.default_rng(0), self.steps_scored(ranks)
        drawn = rng.multinomial(routes, shares, (min(steps, _WARM_UP_STEPS) + steps, len(shares)))
        window = rng.multinomial(min(routes * interval, _LARGEST_COUNT), shares, (1, len(shares)))
        return Replay(drawn[:-steps], drawn[-steps:], window, interval)

    def _recorded(self, steps: int, interval: int) -> Replay:
        chosen = np.arange(len(self.later))
        if len(chosen) > steps:
            runs = np.array_split(np.arange(steps), -(-steps // _RUN))
            skipped = (len(chosen) - steps) * (np.arange(len(runs)) + 0.5) / len(runs)
            chosen = np.concatenate([run + int(skip) for run, skip in zip(runs, skipped, strict=True)])
        recent = self.later[:interval]
        parts = [part.sum(axis=0, dtype=np.float64) for part in np.array_split(recent, min(_WINDOW_PARTS, len(recent)))]
        # A load with only totals has no real steps to warm up on.
        warm_up = self.fitted[-_WARM_UP_STEPS:] if len(self.fitted) > 1 else self.fitted[:0]
        return Replay(
            _whole(warm_up[:, self.is_moe]),
            _whole(self.later[chosen][:, self._later_is_moe]),
            _whole(np.stack(parts)[:, self._later_is_moe]),
            len(recent),
        )


def _whole(counts: np.ndarray) -> np.ndarray:
    return np.rint(counts.astype(np.float64)).clip(max=_LARGEST_COUNT).astype(np.int64)
