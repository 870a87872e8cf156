"""Save the experts that Granite's routers choose for each token of some GSM8K problems, as transformers runs it.

python -m benchmark.record_routes GSM8K_JSONL OUTPUT.npz
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from devtools.server import GRANITE


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", type=Path, help="JSON lines, each with a `question` and an `answer`")
    parser.add_argument("output", type=Path)
    parser.add_argument("--count", type=int, default=64)
    args = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(GRANITE), AutoModel.from_pretrained(GRANITE, dtype=torch.float32)
    chosen: list[torch.Tensor] = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    requests = []
    with args.problems.open() as lines:
        for problem in map(json.loads, islice(lines, args.count)):
            model(**tokenizer(f"{problem['question']}\n{problem['answer']}", return_tensors="pt"))
            requests.append(torch.stack(chosen, dim=1).numpy().astype(np.int16))
            chosen.clear()
    np.savez_compressed(args.output, topk_ids=np.concatenate(requests), seq_lens=list(map(len, requests)))


if __name__ == "__main__":
    main()
