"""`make demo-pd`: serve Granite on a prefill and a decode server behind SGLang's router, and check the answers."""

import shlex
import sys

from huggingface_hub import snapshot_download
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from devtools.cluster import serve_pair
from devtools.demo import PROMPTS
from devtools.reference import NEAR_TIE, Reference
from devtools.server import DP_ATTENTION, GRANITE, Server
from sglang_ep.config import LaunchError
from sglang_ep.launch.disaggregation import require_mooncake

BOTH = shlex.split(
    "--disaggregation-transfer-backend mooncake_tcp --deepep-mode normal --max-total-tokens 2048 "
    "--enable-eplb --eplb-algorithm incremental --ep-num-redundant-experts 4 --eplb-rebalance-num-iterations 10"
)
PREFILL = (*DP_ATTENTION, "--moe-a2a-backend", "moonep", *BOTH)
DECODE = (*DP_ATTENTION, "--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced", *BOTH)
SAMPLING = {"temperature": 0, "max_new_tokens": 48}


def balance_table(servers: dict[str, Server]) -> Table:
    table = Table("Server", "Balancedness as routed", "As computed", "Experts copied")
    for name, server in servers.items():
        # Each is named for its phase.
        totals = server.state()["balance"][name.lower()]
        balance = (f"{totals['mean_load'] / totals[peak]:.3f}" for peak in ("peak_as_routed", "peak_as_computed"))
        table.add_row(name, *balance, str(server.moonep_totals()["copies"]))
    return table


def main() -> None:
    try:
        require_mooncake()
    except LaunchError as error:
        sys.exit(str(error))
    console = Console(markup=False, highlight=False)
    console.print(f"Fetching {GRANITE} (2.7 GB, once)")
    # The servers get a folder, since they cannot reach the hub from their namespace.
    model = snapshot_download(GRANITE)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    for mode, flags in (("prefill", PREFILL), ("decode", DECODE)):
        console.print(f"python -m sglang.launch_server --disaggregation-mode {mode} {' '.join(flags)}", style="bold")

    starting = console.status("Starting both servers and the router")
    with starting, serve_pair(model, PREFILL, DECODE) as pair:
        starting.update("Answering")
        replies = pair.router.post("/generate", input_ids=prompts, sampling_params=SAMPLING)
        table = balance_table({"Prefill": pair.prefill, "Decode": pair.decode})
    for question, reply in zip(PROMPTS, replies, strict=True):
        console.print(f"\n{question}", style="bold")
        console.print(
            reply["text"].strip() + (" ..." if reply["meta_info"]["finish_reason"]["type"] == "length" else "")
        )
    console.print()
    console.print(table)

    with console.status("The servers have stopped. Checking the answers against transformers"):
        reference = Reference(model)
        answers = [reply["output_ids"] for reply in replies]
        worst = [reference.shortfalls(prompt, answer).max() for prompt, answer in zip(prompts, answers, strict=True)]
    right = sum(bool(shortfall <= NEAR_TIE) for shortfall in worst)
    console.print(f"{right} of {len(worst)} answers are transformers' own, token for token.")
    sys.exit(right != len(worst))


if __name__ == "__main__":
    main()
