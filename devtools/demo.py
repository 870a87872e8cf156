"""`make demo`: serve Granite on two ranks with MoonEP and EPLB, ask it a few things, and show the balance."""

from concurrent.futures import ThreadPoolExecutor, as_completed

from huggingface_hub import snapshot_download
from rich.console import Console
from rich.progress import track
from rich.table import Table

from devtools.server import GRANITE, MOONEP_WITH_EPLB, Server, serve
from sglang_ep.cli.status import describe_requests

PROMPTS = (
    "What is the capital of Australia? Answer in one sentence.",
    "Write a Python function that reverses a string. Give only the code.",
    "A train covers 180 km in 2 hours. What is its average speed?",
    "Translate into French: The library opens at nine in the morning.",
    "In one sentence, why is the sky blue?",
    "Write a haiku about a busy harbour.",
    "Name three prime numbers between 20 and 40.",
    "In one sentence, what is a mixture-of-experts model?",
)


def ask(server: Server, prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    reply = server.post("/v1/chat/completions", model=GRANITE, messages=messages, temperature=0, max_tokens=64)
    choice = reply["choices"][0]
    return choice["message"]["content"].strip() + (" ..." if choice["finish_reason"] == "length" else "")


def balance_table(before: dict[str, dict], after: dict[str, dict]) -> Table:
    """before, after: a scheduler's state from `/server_info`."""
    table = Table("Balancedness (1 is perfect)", "With plain dispatch", "As computed")
    for phase, totals in after["balance"].items():
        mean, routed, computed = (
            totals[name] - before["balance"][phase][name]
            for name in ("mean_load", "peak_as_routed", "peak_as_computed")
        )
        table.add_row(phase.capitalize(), f"{mean / routed:.3f}", f"{mean / computed:.3f}")
    table.caption = f"{after['moonep']['copies'] - before['moonep']['copies']} experts copied into prefetch slots"
    return table


def main() -> None:
    console = Console(markup=False, highlight=False)
    console.print(f"Fetching {GRANITE} (2.7 GB, once)")
    snapshot_download(GRANITE)
    console.print(f"python -m sglang.launch_server --model-path {GRANITE} {' '.join(MOONEP_WITH_EPLB)}", style="bold")
    starting = console.status("Starting the server; the first start also compiles the kernels")
    with starting, serve(GRANITE, MOONEP_WITH_EPLB) as server, ThreadPoolExecutor(len(PROMPTS)) as pool:
        starting.stop()
        before = server.state()
        answers = [pool.submit(ask, server, prompt) for prompt in PROMPTS]
        for _ in track(as_completed(answers), "Answering", total=len(answers), console=console):
            pass
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            console.print(f"\n{prompt}", style="bold")
            console.print(answer.result())
        console.print()
        console.print(balance_table(before, after := server.state()))
        console.print(*describe_requests(after["sglang_ep"]["requests"]))
    console.print("The server has stopped. `make serve` starts it and leaves it running.")


if __name__ == "__main__":
    main()
