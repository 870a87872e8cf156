"""A server with two HTTP workers, started as a user's is, on a V4 that transformers saved."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from devtools.server import ADMIN_KEY, READY, serve, wait_until
from sglang_ep import read_load
from sglang_ep.cli import record
from sglang_ep.config import LOAD_ROUTE
from support.checkpoints import deepseek_v4_config, random_prompts, write_checkpoint
from support.command import result_of
from support.dumps import read_private_dump
from support.oracle import INCREMENTAL, SMALL_MODEL, Oracle, generate

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

WORKERS = 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v4_config(), tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ("--tokenizer-worker-num", str(WORKERS), "--tp", "2", "--ep-size", "2", "--enable-metrics")
    # A connection then stays with its worker.
    with serve(checkpoint, (*flags, *INCREMENTAL, *SMALL_MODEL), env={"SGLANG_TIMEOUT_KEEP_ALIVE": "600"}) as running:
        try:
            wait_until(lambda: running.log.count(READY) >= WORKERS, 300)
            yield running
        finally:
            # A launcher that is killed leaves it behind.
            Path(f"/dev/shm/multi_tokenizer_args_{running.process.pid}").unlink(missing_ok=True)


@pytest.fixture
def workers(server):
    """A connection to each worker, which is made while the other is stopped."""
    processes = [process for process in server.processes() if "tokenizer_worker" in " ".join(process.cmdline())]
    assert len(processes) == WORKERS
    sessions = [requests.Session() for _ in processes]
    for session, other in zip(sessions, processes[::-1], strict=True):
        other.suspend()
        try:
            session.get(f"{server.url}/model_info", timeout=60).raise_for_status()
        finally:
            other.resume()
    return sessions


def test_it_answers_as_transformers_does(server, checkpoint):
    Oracle(checkpoint).check(server, random_prompts([9, 70]), 4)


def test_no_worker_title_or_log_shows_the_key(server, workers):
    for worker in workers:
        info = worker.get(f"{server.url}/server_info", timeout=60)
        assert (info.json()["admin_api_key"], info.json()["sglang_ep"]["mode"]) == ("<redacted>", "on")
        assert ADMIN_KEY not in info.text + worker.get(f"{server.url}/metrics", timeout=60).text
    titles = "\n".join(" ".join(process.cmdline()) for process in server.processes())
    assert "-m sglang.launch_server --model-path" in titles
    assert ADMIN_KEY not in titles + server.log


@pytest.mark.parametrize("route", [LOAD_ROUTE, "/set_internal_state", "/update_weights_from_disk"])
def test_each_worker_asks_for_the_admin_key(server, workers, route):
    assert [worker.post(server.url + route, timeout=60).status_code for worker in workers] == [401] * WORKERS


def test_status_mode_and_record_work(server, checkpoint, tmp_path, monkeypatch):
    assert result_of("mode", server.url, "off")["mode"] == result_of("status", server.url)["mode"] == "off"
    (prompt,) = random_prompts([45], seed=1)
    monkeypatch.setattr(record, "_wait", lambda _: generate(server, [prompt], 1))
    result = result_of("record", server.url, "-o", tmp_path / "load.npz")
    assert read_load(tmp_path / "load.npz").tolist() == [Oracle(checkpoint).counts(prompt).tolist()]
    assert "It has a sample" in " ".join(result["notes"])
    assert result_of("mode", server.url, "on")["previous"] == "off"


def test_two_workers_dump_the_load_one_after_the_other(server, workers):
    server.post("/start_expert_distribution_record")
    generate(server, random_prompts([20], seed=2), 1)
    with ThreadPoolExecutor() as pool:
        options = {"headers": server.headers(LOAD_ROUTE), "timeout": 60}
        replies = list(pool.map(lambda worker: worker.post(server.url + LOAD_ROUTE, **options), workers))
    # The first has taken all that was recorded.
    first, second = sorted(replies, key=lambda reply: reply.status_code)
    assert (first.status_code, second.status_code) == (200, 409), first.text
    assert "no load was recorded" in second.text


def test_a_request_dump_is_private_and_replays(server, workers, tmp_path):
    settings = {"dump_requests_folder": str(tmp_path), "dump_requests_threshold": 1}
    route, body = "/configure_logging", {"input_ids": [5, 6, 7], "sampling_params": {"temperature": 0}}
    workers[0].post(server.url + route, json=settings, headers=server.headers(route), timeout=60).raise_for_status()
    body["sampling_params"]["max_new_tokens"] = 3
    workers[0].post(f"{server.url}/generate", json=body, timeout=60).raise_for_status()
    files = wait_until(lambda: [file for file in tmp_path.glob("*.pkl") if file.read_bytes().endswith(b".")])
    ((replayed, recorded),) = read_private_dump(files[0])
    assert server.post("/generate", **replayed)["output_ids"] == recorded["output_ids"]
