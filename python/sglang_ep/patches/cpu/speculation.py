"""Speculative decoding.

Runs SGLang's EAGLE worker on a chain of draft tokens, with torch in place of its kernels, and our attention backend
for the draft.

Why: the kernels that place, link, sample and accept draft tokens need Triton, CUDA or SGLang's own CPU build, and the
draft's attention backend is chosen from a closed list.

Drop when: SGLang has torch fallbacks for them, and asks the platform for the draft's backend.

Lets `--enable-prefill-delayer` run without overlap scheduling.

Why: the delayer insists on overlap, which SGLang turns off for speculation on a CPU. All that it takes from that
setting is which group its ranks vote over, and here both are gloo.

Drop when: SGLang drops that assertion.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_schedule

from sglang_ep.cpu import draft_chain
from sglang_ep.cpu.attention import CpuAttention, DraftAttention
from sglang_ep.patches import hooks

_FACTORY = "sglang.srt.speculative.draft_utils.DraftBackendFactory"
_KERNELS = {
    "mem_cache.allocation.assign_req_to_token_pool_func": draft_chain.reserve_locations,
    "speculative.eagle_utils.build_tree_kernel_efficient_func": draft_chain.link_chains,
    "speculative.eagle_utils.top_k_renorm_prob": draft_chain.keep_top_k,
    "speculative.eagle_utils.top_p_renorm_prob": draft_chain.keep_top_p,
    "speculative.eagle_utils.tree_speculative_sampling_target_only": draft_chain.accept_samples,
    "speculative.eagle_utils.verify_tree_greedy_func": draft_chain.accept_matches,
    "speculative.eagle_worker_common.assign_draft_cache_locs_contiguous_func": draft_chain.write_chain_locations,
    "speculative.eagle_worker_common.fill_bonus_tokens_func": draft_chain.last_accepted,
}


def apply() -> None:
    for target, function in _KERNELS.items():
        hooks.assign(f"sglang.srt.{target}", function)
    hooks.assign("sglang.kernels.ops.speculative.cache_locs.assign_extend_cache_locs_func", draft_chain.chain_locations)
    hooks.replace(
        f"{_FACTORY}.create_decode_backend",
        lambda factory: DraftAttention(factory.draft_model_runner, factory.speculative_num_steps),
    )
    hooks.replace(f"{_FACTORY}.create_draft_extend_backend", lambda factory: CpuAttention(factory.draft_model_runner))

    hooks.around("sglang.srt.managers.prefill_delayer.PrefillDelayer.__init__", _build_delayer)


def _build_delayer(build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with get_schedule().override(disable_overlap_schedule=False):
        build(*args, **kwargs)
