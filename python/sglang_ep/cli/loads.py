"""Open a command's load, and describe it."""

from pathlib import Path

from sglang_ep.cli.terminal import progress
from sglang_ep.simulator.inputs import Load


def open_load(path: Path, dense_layers: int | None, experts: int | None) -> Load:
    with progress(f"Reading {path}"):
        return Load.open(path, dense_layers, experts)


def describe_load(summary: dict) -> str:
    steps = f"{summary['steps']:,} steps" if summary["steps"] > 1 else "totals"
    layers = f"{summary['moe_layers']} MoE layers of {summary['layers']}"
    return f"{summary['path']}: {steps}, {layers}, {summary['experts']} experts, {summary['routes']:,} routes"
