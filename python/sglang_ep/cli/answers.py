"""What `verify` takes from server A, and the file that keeps it for after a restart."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_ep.cli import logprobs
from sglang_ep.cli.client import Client
from sglang_ep.cli.logprobs import Reply
from sglang_ep.formats.faults import naming, require_size
from sglang_ep.formats.writing import replacing

_FORMAT, _VERSION = "sglang-ep verify", 1
# `/server_info` has much else, the server's API keys among it.
_INFO = ("model_path", "dtype", "quantization", "kv_cache_dtype", "startup_time", "random_seed", "port")


@dataclass(frozen=True)
class Answers:
    """replies: for each prompt, the answer, the server's prefill of that, and its prefill of the `nudged` answer."""

    url: str
    info: dict[str, Any]
    new_tokens: int
    replies: list[tuple[Reply, Reply, Reply]]

    @classmethod
    def ask(cls, client: Client, info: dict[str, Any], prompts: list[str] | list[list[int]], tokens: int) -> "Answers":
        answers = logprobs.ask(client, prompts, tokens)
        replies = zip(answers, *logprobs.read_back(client, answers), strict=True)
        return cls(client.url, {key: info.get(key) for key in _INFO}, tokens, list(replies))

    @classmethod
    def read(cls, path: Path) -> "Answers":
        with naming(path):
            require_size(path.stat().st_size, "the file")
            try:
                saved = json.loads(path.read_bytes())
                if (saved["format"], saved["version"]) != (_FORMAT, _VERSION) or not saved["replies"]:
                    raise KeyError
                parse = logprobs.parse
                replies = [(parse(answer), parse(read), parse(nudged)) for answer, read, nudged in saved["replies"]]
                return cls(saved["url"], {key: saved["info"][key] for key in _INFO}, int(saved["new_tokens"]), replies)
            except (KeyError, TypeError, ValueError, IndexError):
                raise ValueError(
                    "it is not a whole file of `sglang-ep verify --save`, in a version that we know"
                ) from None

    def write(self, path: Path) -> None:
        replies = [[reply.source for reply in three] for three in self.replies]
        with replacing(path) as file:
            file.write(json.dumps({"format": _FORMAT, "version": _VERSION, **vars(self), "replies": replies}).encode())

    def are_from(self, info: dict[str, Any]) -> bool:
        """Whether that is the same running server, under whatever name. No two take equally long to start."""
        return bool(self.info["startup_time"]) and self.info == {key: info.get(key) for key in _INFO}
