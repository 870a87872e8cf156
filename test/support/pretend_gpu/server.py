"""One rank of a server: SGLang's own scheduler and event loop, with a script in place of the tokenizer's process."""

import dataclasses
from array import array
from itertools import pairwise

import torch
import torch.distributed as dist
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import BatchTokenIDOutput, SetInternalStateReq, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs
from sglang.srt.utils import configure_logger

from sglang_ep.check.on_gpus import resolve_arguments
from sglang_ep.config import MODE_NUMBERS
from support.pretend_gpu.checkpoints import VOCABULARY
from support.pretend_gpu.findings import Step


def _ports(port):
    """No other process has the far ends of these sockets, which are in the working folder."""
    needed = [each.name for each in dataclasses.fields(PortArgs) if each.default is dataclasses.MISSING]
    sockets = {name: f"ipc://{name}" if name.endswith("_ipc_name") else None for name in needed}
    return PortArgs(**sockets | {"nccl_port": port})


def _tokens_of(output):
    """Each request's. SGLang 1.0 joins them."""
    if hasattr(output, "output_ids"):
        return output.output_ids
    return [output.output_ids_flat[start:end] for start, end in pairwise(output.output_ids_offsets)]


class Server:
    """Every rank builds one, and runs the same script."""

    def __init__(self, launch, checkpoint, rank, port):
        argv = launch.arguments(checkpoint, rank, port)
        self.args = resolve_arguments({"argv": argv, "env": launch.variables})
        assert not isinstance(self.args, str), f"The launch is refused: {self.args}"
        dp_rank = rank if launch.command.has("--attn-dp-size") else None
        publish(self.args, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=dp_rank, gpu_id=0))
        configure_logger(self.args, prefix=f" rank {rank}")
        # Nothing reads the loads, and their file would stay in shared memory.
        scheduler.create_load_snapshot_writer = lambda *_, **__: None
        self.scheduler, self.rank = scheduler.Scheduler(self.args, _ports(port)), rank
        self._votes = dist.new_group()
        self._takes_requests = get_parallel().attn_tp_rank == 0
        self._inbox, self._outputs, self._running, self.steps = [], {}, set(), []
        self._watch_steps(self.scheduler.tp_worker.model_runner)

    def run(self, script):
        """Serve until a generator ends, and return its result. It goes on whenever the scheduler looks for requests."""

        def pull(_):
            next(script)
            taken, self._inbox = self._inbox, []
            return taken if self._takes_requests else None

        type(self.scheduler.request_receiver)._pull_raw_reqs = pull
        SenderWrapper.send_output = lambda _, output, *__: self._receive(output)
        try:
            self.scheduler.run_event_loop()
        except StopIteration as end:
            return end.value

    def generate(self, prompts, new_tokens):
        """prompts: for this rank, by a name. A decode server derives each one's first token from that name."""
        self._outputs = {name: [] for name in prompts if self._takes_requests}
        self._running = set(self._outputs)
        self._inbox += [self._request(name, prompts[name], new_tokens) for name in self._outputs]
        yield
        while self.on_any_rank(self._running or not self.scheduler.is_fully_idle()):
            yield
        return self._outputs

    def ask_mode(self, mode):
        """As `sglang-ep mode` does."""
        self._inbox.append(SetInternalStateReq(server_args={"ep_mode": MODE_NUMBERS[mode]}))

    def on_any_rank(self, condition):
        vote = torch.tensor(int(bool(condition)))
        dist.all_reduce(vote, group=self._votes)
        return bool(vote)

    def _request(self, name, prompt, new_tokens):
        sampling = SamplingParams(max_new_tokens=new_tokens, temperature=0, ignore_eos=True)
        sampling.normalize(None)
        return TokenizedGenerateReqInput(
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
            **{"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": False},
            rid=name,
            input_ids=array("q", prompt),
            sampling_params=sampling,
            # SGLang's mark for a request whose KV cache is not transferred. Nothing connects to it.
            bootstrap_host=FAKE_BOOTSTRAP_HOST,
            bootstrap_room=self.rank,
        )

    def _receive(self, output):
        if isinstance(output, BatchTokenIDOutput) and self._takes_requests:
            for name, tokens, ended in zip(output.rids, _tokens_of(output), output.finished_reasons, strict=True):
                self._outputs[name] += tokens
                if ended:
                    assert ended["type"] == "length", ended
                    self._running.remove(name)

    def _watch_steps(self, runner):
        forward = runner.forward

        def watched(batch, *args, **options):
            tokens, mode = batch.input_ids.cpu(), batch.forward_mode
            if mode.is_extend() and not mode.is_target_verify():
                tokens = tokens[torch.tensor(batch.extend_seq_lens_cpu).cumsum(0) - 1]
            output = forward(batch, *args, **options)
            logits = output.logits_output.next_token_logits.cpu() if len(tokens) else torch.empty(0, VOCABULARY)
            self.steps.append(Step(tokens, logits[: len(tokens)]))
            return output

        runner.forward = watched
