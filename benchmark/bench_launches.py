"""Run `sglang-ep check` on published launches, each as if on its GPU, and time it.

    python -m benchmark.bench_launches FOLDER

FOLDER has `launches.json`, a list of {config, gpu, nodes, flags, env, published}, and `configs/CONFIG/config.json`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

# The launches on Blackwell are for several cards, and this one holds them all.
GPUS = {"hopper": "h200", "blackwell": "gb300"}


def command_of(launch: dict, folder: Path) -> str:
    variables = "".join(f"{name}={value} " for name, value in launch["env"].items())
    nodes = f" --nnodes {launch['nodes']} --node-rank $NODE --dist-init-addr $FIRST:5757" * (launch["nodes"] > 1)
    model = folder / "configs" / launch["config"]
    return f"{variables}python -m sglang.launch_server --model-path {model} {launch['flags']}{nodes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", type=int, default=1, help="take only every so many")
    args, found, seconds = parser.parse_args(), Counter[str](), []
    for launch in json.loads((args.folder / "launches.json").read_text())[:: args.step]:
        command, started = command_of(launch, args.folder), time.perf_counter()
        check = [sys.executable, "-m", "sglang_ep.cli", "check", "--json", "--gpu", GPUS[launch["gpu"]], "--", command]
        result = json.loads(subprocess.run(check, stdout=subprocess.PIPE, check=False).stdout)
        seconds.append(time.perf_counter() - started)
        found.update(name for name in ("accepted", "edited", "ok") if result.get(name))
        added = [word for word in (result["command"] or "").split() if word not in command.split()]
        print(f"{launch['config']}, {seconds[-1]:.0f} s: {result.get('refusal') or ' '.join(added)}", flush=True)
    print(f"Of {len(seconds)}: {found['accepted']} accepted, {found['edited']} edited, {found['ok']} fit")
    print(f"Seconds: {sorted(seconds)[len(seconds) // 2]:.0f} in the median, and at most {max(seconds):.0f}")


if __name__ == "__main__":
    main()
