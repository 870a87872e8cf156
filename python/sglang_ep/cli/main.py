"""The subcommands and their options."""

import importlib
import io
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import click

from sglang_ep.cli.terminal import CommandError, show
from sglang_ep.config import CHOICES, LONGEST_TRIAL, MODES
from sglang_ep.formats.faults import MOST_LAYERS, MOST_SLOTS, FileError, printable
from sglang_ep.planning.cost.model_shape import CARDS
from sglang_ep.simulator.errors import REPLAYED_LAYERS, InputError

_REFUSED, _INTERRUPTED = 2, 130


class _Finite(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def _rank_counts(ctx: click.Context, param: click.Parameter, value: str | None) -> list[int] | None:
    return None if value is None else list(dict.fromkeys(_COUNT(part, param, ctx) for part in value.split(",")))


_PATH = click.Path(path_type=Path, readable=False)
_COUNT, _SPARE = click.IntRange(1, MOST_SLOTS), click.IntRange(0, MOST_SLOTS)
_POSITIVE, _SHARE = _Finite(0, 1e9, min_open=True), _Finite(0.01, 1)

_load = click.argument("load", type=_PATH)
_urls = click.argument("urls", metavar="URL...", nargs=-1, required=True)
_groups = click.option("--groups", type=_COUNT, help="Keep each of this many expert groups within one node.")
_nodes = click.option("--nodes", type=_COUNT, default=1, help="The nodes that the ranks span.")
_redundant = click.option(
    "--redundant", type=_SPARE, help="Slots beyond the experts, in each layer.  [default: the given placement's, or 0]"
)
_current = click.option("--from", "current", type=_PATH, help="The placement in use.  [default: the experts in order]")
_dense = click.option(
    "--dense-layers",
    type=click.IntRange(0, MOST_LAYERS),
    help="The model's leading dense layers, if LOAD leaves them out.",
)
_step_tokens = click.option(
    "--step-tokens",
    type=click.IntRange(1, 2**24),
    help="A rank's tokens in a step, if LOAD has no steps.  [default: 4096 in prefill, 128 in decode]",
)
_experts = click.option("--experts", type=_COUNT, help="The model's experts, if LOAD does not show the last of them.")
_model = click.option(
    "--model",
    metavar="NAME|PATH",
    help="A config.json, or one of v3, v4-pro, v4-flash, v4-flash-fp8, kimi-k2 and granite.  "
    "[default: as recorded, or the one of LOAD's shape]",
)
_crossing_cost = click.option(
    "--crossing-cost",
    type=_Finite(0, 2**20),
    help="The price of a token's transfer, as the server's --ep-crossing-cost. 0 plans for the balance alone.  "
    "[default: an estimate]",
)
_score = click.option("--score", type=_PATH, help="Other traffic to score on.  [default: LOAD's later half]")
_prompts = click.option(
    "--prompts",
    metavar="TRACE|URL|LENGTH",
    help="Forecast tokens a second for these prompts: a file of JSON lines with input_length, a running server's "
    "lengths, or a typical length in tokens.",
)
_all = click.option("--all", "everything", is_flag=True, help="Show every setting that was tried, and every note.")
_DEPLOYMENT = (
    _model,
    _crossing_cost,
    click.option(
        "--gpu",
        metavar="NAME|PATH",
        help=f"{', '.join(CARDS)}, cpu, or a file of fit-costs.  [default: as recorded, or h100]",
    ),
    click.option(
        "--phase",
        type=click.Choice(["prefill", "decode"]),
        help="What the server does.  [default: as LOAD shows, or both]",
    ),
    click.option(
        "--moe-share",
        type=_SHARE,
        help="The MoE layers' share of a step's time.  [default: from the times of the model's attention]",
    ),
    click.option(
        "--max-layers", type=_COUNT, default=REPLAYED_LAYERS, help="In prefill, so many layers stand for all."
    ),
    click.option("--mem-fraction", type=_SHARE, default=0.85, help="The server's --mem-fraction-static."),
    click.option(
        "--batch-overlap/--no-batch-overlap",
        default=None,
        help="Whether the server runs two-batch overlap.  [default: times are without, and moonep must win either way]",
    ),
)


def _deployment(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_DEPLOYMENT):
        command = option(command)
    return command


_api_key = click.option("--api-key", envvar="SGLANG_API_KEY", show_envvar=True, help="The server's key, if it has one.")
_admin_api_key = click.option(
    "--admin-api-key",
    envvar="SGLANG_ADMIN_API_KEY",
    show_envvar=True,
    help="Its key for control routes, if it has one.",
)


class _Subcommand(click.Command):
    """Runs the module of its name, whose `run` returns a result in JSON's types, and whose `describe` words that."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."))

    def invoke(self, ctx: click.Context) -> None:
        module = importlib.import_module(f"{__package__}.{str(self.name).replace('-', '_')}")
        as_json = ctx.params.pop("as_json")
        result = module.run(**ctx.params)
        show(result, module.describe, as_json)
        if not result.get("ok", True):
            sys.exit(1)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120})
@click.version_option(package_name="sglang-ep")
def commands() -> None:
    """See an MoE model's imbalance, learn what will pay, plan it, and check it.

    LOAD is a dump of SGLang, vllm-ascend or TensorRT-LLM, or a .npy, .npz or CSV file, of up to 4 GiB.
    URL... is one server, several, or SGLang's router, whose workers are then found.
    """


class _UrlOrCommand(_Subcommand):
    """All words after a command's first are its own, whereas our options may follow a URL."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = "--" not in args and any("://" in word for word in args[:1])
        return super().parse_args(ctx, args)


@commands.command(cls=_UrlOrCommand, context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="URL | -- COMMAND", nargs=-1, type=click.UNPROCESSED)
@click.option("--gpu", type=click.Choice(list(CARDS), case_sensitive=False), default="h100", help="The server's card.")
@click.option(
    "--model",
    metavar="NAME|PATH",
    help="A config.json, or one of v3, v4-pro, v4-flash, v4-flash-fp8 and kimi-k2.  "
    "[default: the command's --model-path]",
)
@click.option("--load", type=_PATH, help="Recorded traffic, to size the edit by and to forecast the gain.")
@_score
@_prompts
@_api_key
@_all
def check() -> None:
    """Check a launch with no GPU and no weights, and print it edited.

    Give a running server's URL, or put `sglang-ep check --` in front of the launch in your script. Neither can be
    misread. A script or a manifest may also come on standard input; nothing in it is run. Exits with 1 if the launch
    is refused, cannot start or does not fit.
    """


@commands.command(cls=_Subcommand)
@_load
@click.option("--ranks", type=_COUNT, help="Expert-parallel ranks.", required=True)
@_redundant
@_nodes
@_groups
@_model
@_crossing_cost
@click.option(
    "--shared", is_flag=True, help="The server has --enable-waterfill, so light ranks compute the shared expert."
)
@_current
@click.option("--max-moves", type=click.IntRange(0, 2**62), help="The most experts that may change rank, with --from.")
@click.option(
    "--format",
    "engine",
    type=click.Choice(["sglang", "vllm-ascend", "tensorrt-llm"], case_sensitive=False),
    default="sglang",
    help="Whose file to write.",
)
@_dense
@_experts
@click.option("-o", "--output", type=_PATH, help="The file to write. Without it, the plan is only described.")
def plan() -> None:
    """Plan a placement for a load."""


@commands.command(cls=_Subcommand)
@_load
@_score
@_prompts
@click.option(
    "--ranks",
    metavar="N,N,...",
    callback=_rank_counts,
    help="The rank counts to try.  [default: as recorded, or 8, or the fewest that fit]",
)
@_deployment
@click.option("--redundant", type=_SPARE, help="Try only this many, rounded up to divide by the ranks.")
@click.option("--ranks-per-node", type=_COUNT, help="Prefetch copies stay within a node.  [default: as recorded, or 8]")
@_groups
@click.option("--prefetch-slots", type=_SPARE, help="Try only this many on a rank, under moonep.")
@click.option("--moonep-plan", type=click.Choice(CHOICES["moonep_plan"]), default="ahead", help="As the server's flag.")
@click.option(
    "--eplb-dispatch", type=click.Choice(["static", "dynamic", "lp"]), help="Try SGLang's EPLB with only this one."
)
@click.option("--rebalance-interval", type=click.IntRange(1, 2**30), default=1000, help="Steps between rebalances.")
@_step_tokens
@click.option("--max-steps", type=click.IntRange(1), help="The most steps to score.  [default: what takes seconds]")
@_dense
@_experts
@click.option(
    "--preset",
    type=click.Choice(["v3-h100", "v4-pro-h100", "v4-flash-h100", "granite-cpu"]),
    help="A model and a GPU in one word.",
)
@_all
def simulate() -> None:
    """Compare the ways of balancing on a load, and recommend one."""


@commands.command(cls=_Subcommand)
@_load
@_score
@click.option("--placement", type=_PATH, help="The placement to show as `after`.  [default: the recommended one]")
@click.option(
    "--ranks",
    type=_COUNT,
    help="Expert-parallel ranks.  [default: the placement's; with none, 8 or the fewest that fit]",
)
@_deployment
@click.option("--ranks-per-node", type=_COUNT, help="The ranks in a node.  [default: as recorded, or 8]")
@_redundant
@_current
@_step_tokens
@_dense
@_experts
@click.option("-o", "--output", type=_PATH, default="report.html", help="The page to write.")
def report() -> None:
    """Draw a load's imbalance, and what balancing would gain, on one page that works offline."""


@commands.command(cls=_Subcommand)
@_urls
@click.option("--seconds", type=_Finite(0, 1e6, min_open=True), default=60, help="How long to record.")
@click.option(
    "-o", "--output", type=_PATH, help="A .pt, .json or .npz file.  [default: load.pt, or load.npz without torch]"
)
@click.option("--dump-dir", type=_PATH, help="Read the server's dump from this folder, and not over HTTP.")
@click.option("--allow-reset", is_flag=True, help="On plain SGLang, discard the counts that its EPLB has so far.")
@_api_key
@_admin_api_key
def record() -> None:
    """Take a running server's load, without disturbing its EPLB. Of several, each gets a file named for it."""


@commands.command(cls=_Subcommand)
@click.argument("url_a")
@click.argument("url_b", required=False)
@click.option("--save", type=_PATH, help="Keep the one server's answers in this file, for --against.")
@click.option("--against", type=_PATH, help="Compare the one server with the answers in this file.")
@click.option("--router", metavar="URL", help="Send the prompts through this, if the server is a disaggregated one.")
@click.option("--prompts", type=_PATH, help="A text file with a prompt on each line.  [default: 16 built in]")
@click.option("--new-tokens", type=click.IntRange(2, 2**16), help="To generate for each prompt.  [default: 32]")
@click.option(
    "--tolerance",
    type=_POSITIVE,
    help="The mean difference in log-probability that is still rounding.  [default: from the servers' own noise]",
)
@_api_key
def verify() -> None:
    """Check that server B answers as server A does. Exits with 1 if they differ by more than rounding.

    With one cluster, run it with --save, restart the server, and run it with --against.
    """


@commands.command(cls=_Subcommand)
@click.argument("words", metavar=f"URL... [{'|'.join(MODES)}]", nargs=-1, required=True)
@_api_key
@_admin_api_key
def mode() -> None:
    """Show or set running servers' mode.

    baseline serves as SGLang's EPLB would. off stops every split, copy and move at once.
    """


@commands.command(cls=_Subcommand)
@_urls
@_api_key
def status() -> None:
    """Show a running server's mode, balance, time, costs, memory and options; or a row for each of several."""


@commands.command(cls=_Subcommand)
@_urls
@click.option(
    "--seconds", type=_Finite(0, LONGEST_TRIAL, min_open=True), default=600, help="The most that it may take."
)
@click.option("--keep-faster", is_flag=True, help="Leave the faster side on, if the trial can tell which that is.")
@click.option("-o", "--output", type=_PATH, help="Write a page with plots to this file.")
@_api_key
@_admin_api_key
def trial() -> None:
    """Measure the gain over plain SGLang, on a running server's live traffic.

    The server alternates the two, stops once it is sure, and returns to its mode even if this command is killed.
    """


@commands.command(cls=_Subcommand)
@click.argument("tables", nargs=-1, required=True, type=_PATH)
@click.option("--device", help="Use the rows whose device has this in its name, such as H100.")
@click.option("--memory-gb", type=_POSITIVE, default=85.5, help="One GPU's memory, in units of 10^9 bytes.")
@click.option("-o", "--output", type=_PATH, help="The .json file to write, which --gpu takes.")
def fit_costs() -> None:
    """Fit simulate's times to measured ones. TABLES are Parquet or CSV files as aiconfigurator's, or a folder."""


@commands.command("compile", cls=_Subcommand)
def compile_planners() -> None:
    """Compile the planners now, as when building an image, so that no launch waits for them."""


@commands.command(cls=_Subcommand)
def doctor() -> None:
    """Show versions, the platform, transports, and each patch's state. Exits with 1 if a launch would fail."""


@commands.command(context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def compile_deep_gemm(flags: tuple[str, ...]) -> None:
    """Run `python -m sglang.compile_deep_gemm` for a launch that has our flags. FLAGS are the server's."""
    if not find_spec("sglang"):
        raise CommandError("compile-deep-gemm needs SGLang: install the `serve` extra")
    from sglang.srt.plugins import load_plugins

    # By itself it loads no plugin, and so would reject our flags.
    sys.argv[1:] = flags
    load_plugins()
    # As the main module, since the server that it spawns looks for a function there.
    runpy.run_module("sglang.compile_deep_gemm", run_name="__main__", alter_sys=True)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name need not be in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        commands.main(arguments, "sglang-ep", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(_REFUSED)
    except click.ClickException as error:
        _stop(" ".join(error.format_message().split()))
    except (CommandError, FileError, InputError) as error:
        _stop(str(error))
    except MemoryError:
        _stop("there is not enough memory")
    except click.Abort:
        _stop("interrupted", _INTERRUPTED)


def _stop(cause: str, status: int = _REFUSED) -> NoReturn:
    click.echo(f"sglang-ep: {printable(cause)}", err=True)
    sys.exit(status)
