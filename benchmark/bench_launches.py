"""How many published launches are accepted with `incremental` + `balanced`, each resolved as if on its GPU.

    PYTHONPATH=test python -m benchmark.bench_launches FOLDER

FOLDER has `launches.json`, a list of {config, gpu, nodes, flags, env, published}, and `configs/CONFIG/config.json`.
"""

import argparse
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from support.as_if_on_cuda import resolve_all

OURS = "--enable-eplb --eplb-algorithm incremental --ep-dispatch-algorithm balanced"


def resolve_published(folder: Path, flags: str = OURS) -> list[dict]:
    """Each launch, with `resolved` added. One that has no replicas gets one a rank."""
    launches = json.loads((folder / "launches.json").read_text())
    with TemporaryDirectory() as scratch:
        models = Path(shutil.copytree(folder / "configs", Path(scratch, "configs")))
        for file in models.glob("*/config.json"):
            config = json.loads(file.read_text())
            file.write_text(json.dumps({key: config[key] for key in config.keys() - {"auto_map"}}))
        for gpu in {launch["gpu"] for launch in launches}:
            chosen = {str(index): launch for index, launch in enumerate(launches) if launch["gpu"] == gpu}
            requests = {name: _request(launch, models, flags) for name, launch in chosen.items()}
            for name, resolved in resolve_all(requests, gpu).items():
                chosen[name]["resolved"] = resolved
    return launches


def _request(launch: dict, models: Path, flags: str) -> dict:
    given = launch["flags"].split()
    argv = ["--model-path", str(models / launch["config"]), "--skip-tokenizer-init", *given, *flags.split()]
    if "--ep-num-redundant-experts" not in given:
        argv += ["--ep-num-redundant-experts", given[given.index("--tp-size") + 1]]
    if launch["nodes"] > 1:
        argv += ["--nnodes", str(launch["nodes"]), "--dist-init-addr", "127.0.0.1:5757"]
    return {"argv": argv, "env": launch["env"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--flags", default=OURS, help="added to each launch")
    args = parser.parse_args()
    launches = resolve_published(args.folder, args.flags)
    accepted = [launch for launch in launches if "refused" not in launch["resolved"]]
    for launch in launches:
        if refusal := launch["resolved"].get("refused"):
            print(f"{launch['config']} {launch['flags']}\n  {refusal}")
    published = [sum(launch["published"] for launch in some) for some in (accepted, launches)]
    print(f"Accepted: {len(accepted)} of {len(launches)} launches, for {published[0]} of {published[1]} recipes")


if __name__ == "__main__":
    main()
