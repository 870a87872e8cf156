"""Few-shot GSM8K against a running server, by SGLang's own client: accuracy, invalid rate, latency and throughput.

    python benchmark/gsm8k/bench_sglang.py --data-path test.jsonl --save-answers first.jsonl
    python benchmark/gsm8k/bench_sglang.py --data-path test.jsonl --compare-with first.jsonl

Decoding is greedy, and nothing is downloaded. SGLang's examples are the file's first problems, and it asks those too.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

from sglang.test import few_shot_gsm8k as client

Answer = dict[str, Any]


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def ask(args: argparse.Namespace, problems: list[dict[str, str]]) -> list[Answer]:
    # The client returns only totals. Its answers go to a dump in the working directory, which we take instead.
    with mock.patch.object(client, "dump_state_text") as dump, warnings.catch_warnings(action="ignore"):
        try:
            client.run_eval(args)
        except (KeyError, RuntimeError) as error:  # how each release's client shows that a request failed
            raise SystemExit(
                f"The server at {args.host}:{args.port} left a question unanswered; see its log"
            ) from error
    _, states = dump.call_args.args
    return [
        {
            "question": problem["question"],
            "text": state["answer"],
            "value": client.get_answer_value(state["answer"]),
            "expected": client.get_answer_value(problem["answer"]),
            "cut_off": state.get_meta_info("answer")["finish_reason"]["type"] == "length",
        }
        for problem, state in zip(problems, states, strict=True)
    ]


def compare(answers: list[Answer], earlier: list[Answer]) -> str:
    pairs = list(zip(answers, earlier, strict=True))
    texts, values = (sum(now[key] != then[key] for now, then in pairs) for key in ("text", "value"))
    gains = [(now["value"] == now["expected"]) - (then["value"] == then["expected"]) for now, then in pairs]
    return (
        f"Of {len(pairs)} answers, {texts} differ in text and {values} in value: "
        f"{gains.count(1)} became right and {gains.count(-1)} became wrong"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-path", type=Path, required=True, help="test.jsonl of openai/grade-school-math")
    parser.add_argument("--num-shots", type=int, default=5)
    parser.add_argument("--num-questions", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--parallel", type=int, default=128, help="requests at once")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--save-answers", type=Path, help="write each answer to this file, as JSON lines")
    parser.add_argument("--compare-with", type=Path, help="count the answers that differ from this saved run")
    args = parser.parse_args()

    for name, least in (("num_shots", 0), ("num_questions", 1), ("max_new_tokens", 1), ("parallel", 1)):
        if getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be {least} or more")
    try:
        problems = read_lines(args.data_path)
        earlier = read_lines(args.compare_with) if args.compare_with else None
        if args.save_answers:
            args.save_answers.touch()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(problems) < max(args.num_shots, args.num_questions):
        parser.error(f"{args.data_path} has only {len(problems)} problems")
    problems = problems[: args.num_questions]
    if not all({"question", "answer"} <= problem.keys() for problem in problems):
        parser.error(f"each line of {args.data_path} needs a `question` and an `answer`")
    if earlier is not None and [line.get("question") for line in earlier] != [line["question"] for line in problems]:
        parser.error(f"{args.compare_with} does not answer these {len(problems)} questions")

    answers = ask(args, problems)
    print(f"Cut off at --max-new-tokens: {sum(answer['cut_off'] for answer in answers)}")
    if args.save_answers:
        args.save_answers.write_text("".join(json.dumps(answer) + "\n" for answer in answers))
    if earlier is not None:
        print(compare(answers, earlier))


if __name__ == "__main__":
    main()
