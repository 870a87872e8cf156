"""Has the DP controller send each request to the rank on which it costs the least time, by the rank's queue and cache.

Why: SGLang's methods are a fixed list, and none knows what a rank has cached, or what its queue's context costs.

Drop when: SGLang lets a plugin register a load balance method.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.data_parallel_controller import sock_send
from sglang.srt.runtime_context import get_parallel

from sglang_ep.config import EpConfig
from sglang_ep.patches import hooks
from sglang_ep.requests.choose import PrefixIndex, RankChooser, Request
from sglang_ep.requests.exchange import Reports, key_of, settings_in, states_in

_CONTROLLER = "sglang.srt.managers.data_parallel_controller.DataParallelController"
# The control requests after which no rank has its old prefixes, by how their classes' names begin.
_EMPTY_THE_CACHES = ("FlushCache", "UpdateWeightFrom", "UpdateWeightsFrom", "EndWeightUpdate", "ReleaseMemory")


def apply() -> None:
    hooks.after(f"{_CONTROLLER}.__init__", _start)
    hooks.before(f"{_CONTROLLER}.send_control_message", _forget)


class _Workers(list[Any]):
    """The ranks' sockets. last: the rank that was last sent to, which SGLang's methods do not return."""

    last = 0

    def __getitem__(self, rank: Any) -> Any:
        self.last = rank
        return super().__getitem__(rank)


class Balanced:
    """The controller's method. The one that it has replaced serves until the ranks report, and in any mode but `on`."""

    def __init__(self, controller: Any) -> None:
        self._controller, self._role = controller, controller.server_args.disaggregation_mode
        self._reports = Reports(controller.port_args.instance_id, receives=True)
        self._sglangs: Callable[[Any], None] = controller.dispatching
        replaced = EpConfig.of(controller.server_args).ep_baseline_load_balance_method
        # SGLang has not been told of this one, or a decode server would no longer ask for a request's prefill rank.
        if replaced == "follow_bootstrap_room" or (replaced == "auto" and self._role == "prefill"):
            self._sglangs = controller.follow_bootstrap_room_scheduler
        self.chooser: RankChooser | None = None
        self._on, controller.workers = False, _Workers(controller.workers)

    def __call__(self, request: Any) -> None:
        controller = self._controller
        self._take_report()
        among = [rank for rank in controller._active_workers if controller.status[rank]]
        if not (self.chooser and self._on and among):
            self._sglangs(request)
            # The prefix will still be cached there when the mode is `on` again.
            if self.chooser:
                self.chooser.choose(_described(request), [controller.workers.last])
        elif controller.maybe_external_dp_rank_routing(request):
            self.chooser.choose(_described(request), [request.routed_dp_rank])
        else:
            sock_send(controller.workers[self.chooser.choose(_described(request), among)], request)

    def _take_report(self) -> None:
        if (rows := self._reports.receive()) is None:
            return
        self._on, page, cost = settings_in(rows)
        if not self.chooser:
            prefills, decodes = self._role != "decode", self._role != "prefill"
            index = PrefixIndex(len(rows), page) if page and prefills else None
            self.chooser = RankChooser(len(rows), cost, index, prefills=prefills, decodes=decodes)
        self.chooser.cost = cost
        self.chooser.update(states_in(rows))


def _described(request: Any) -> Request:
    # The ids of a prompt with images or embeddings do not tell it from another.
    by_ids = request.mm_inputs is None and getattr(request, "input_embeds", None) is None
    namespace = tuple(str(getattr(request, name, None)) for name in ("cache_salt", "extra_key", "lora_id"))
    tokens, output = request.input_ids or (), request.sampling_params.max_new_tokens
    return Request(key_of(request.rid), max(len(tokens), 1), tokens if by_ids else (), namespace, output)


def _start(_: None, controller: Any, *__: object, **___: object) -> None:
    if get_parallel().node_rank == 0:
        controller.dispatching = Balanced(controller)


def _forget(controller: Any, message: object) -> None:
    chooser = getattr(controller.dispatching, "chooser", None)
    if chooser and chooser.index and type(message).__name__.startswith(_EMPTY_THE_CACHES):
        chooser.index.clear()
