"""The launches that the recipes and the manifest give, cut down to two ranks."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

from sglang_ep.check.command import MODEL_FLAGS, Command
from sglang_ep.check.released import CHECKPOINTS

RANKS = 2
_ROOT = Path(__file__).parents[3]
# Decode batches are this many times smaller, and so is DeepEP's limit, which a launch then exceeds if it did before.
_SMALLER, _DEEPEP_LIMIT = 8, "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_FIXED = {
    "--skip-tokenizer-init": True,
    "--max-total-tokens": "65536",
    "--disable-custom-all-reduce": True,
    "--disable-flashinfer-autotune": True,
    "--random-seed": "0",
    "--log-level": "warning",
    # So that a few small batches are worth a rebalance.
    "--eplb-move-cost": "0",
}


class Launch(NamedTuple):
    """released: the checkpoint's key in `CONFIGS`."""

    command: Command
    released: str

    @classmethod
    def of(cls, text):
        command = Command(text)
        return cls(command, CHECKPOINTS[Path(command.value(*MODEL_FLAGS)).name.lower()])

    def edited(self, changes):
        return self._replace(command=self.command.edited(changes))

    @property
    def variables(self):
        """Only SGLang's, since the manifest's HOME is a pod's."""
        own = {name: value for name, value in self.command.variables.items() if name.startswith("SGLANG_")}
        # That queue would leave its shared memory behind.
        own["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"
        return own | {_DEEPEP_LIMIT: str(int(own.get(_DEEPEP_LIMIT, 128)) // _SMALLER)}

    def arguments(self, checkpoint, rank, port):
        """For one rank, whose working folder is its own. A launch of several nodes has a rank on each of two."""
        ranks = int(self.command.value("--tp"))
        changes = {
            "--model-path": lambda _: checkpoint,
            **dict.fromkeys(("--tp", "--attn-dp-size", "--ep-size", "--nnodes"), lambda _: RANKS),
            "--node-rank": lambda _: rank,
            "--dist-init-addr": lambda _: f"127.0.0.1:{port}",
            "--host": lambda _: "127.0.0.1",
            "--ep-num-redundant-experts": lambda _: 2 * RANKS,
            "--cuda-graph-max-bs-decode": lambda size: int(size) // _SMALLER,
            "--max-running-requests": lambda size: int(size) * RANKS // ranks // _SMALLER,
            "--chunked-prefill-size": lambda size: int(size) * RANKS // ranks,
            **dict.fromkeys(("--eplb-save-placement", "--init-expert-location"), lambda path: Path(path).name),
        }
        # A prefill server takes only a step or two for some requests.
        interval = "4" if self.command.value("--disaggregation-mode") == "prefill" else "8"
        flags = self.command.edited(_FIXED | {"--eplb-rebalance-num-iterations": interval}).flags
        words = [str(word) for name, values, _ in flags for word in (name, *map(changes.get(name, str), values))]
        if largest := self.command.value("--cuda-graph-max-bs-decode"):
            words += ["--cuda-graph-bs-decode", "4", str(int(largest) // _SMALLER)]
        return words


def _named(source, texts):
    named = {}
    for launch in map(Launch.of, texts):
        name = f"{source}, {launch.released}, {launch.command.value('--disaggregation-mode') or 'both phases'}"
        named[f"{name}, {len(named)}" if name in named else name] = launch
    assert named, f"The {source} has no launch"
    return named


def documented():
    """By a name such as `recipe, v3, decode`."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (_ROOT / "docs/quickstart.md").read_text(), re.M | re.S)
    items = yaml.safe_load((_ROOT / "deploy/kubernetes.yaml").read_text())["items"]
    groups = [item["spec"]["leaderWorkerTemplate"] for item in items if item["kind"] == "LeaderWorkerSet"]
    containers = [yaml.dump(group["workerTemplate"]["spec"]["containers"][0]) for group in groups]
    recipes = [block for block in blocks if "sglang.launch_server" in block]
    return _named("recipe", recipes) | _named("manifest", containers)
