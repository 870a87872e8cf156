"""The keys in a launch that has none of our flags, in processes that SGLang starts or that another package serves."""

import asyncio
import pickle
from unittest.mock import MagicMock

import pytest

from devtools.ranks import run_ranks
from sglang_ep.patches import series

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

KEYS = {"api_key": "made-up-key", "admin_api_key": "made-up-admin-key", "ssl_keyfile_password": "made-up-password"}


def apart(function, *args):
    """In a process that has not loaded the plugin."""
    return run_ranks(1, function, *args)[0]


def arguments(folder, **options):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    (file := folder / "tls.pem").touch()
    # SGLang resolves the arguments of this model without looking for it.
    server_args = ServerArgs(model_path="dummy", ssl_keyfile=str(file), ssl_certfile=str(file), **KEYS, **options)
    server_args.resolve_once()
    return server_args


def sent(folder):
    return pickle.dumps(arguments(folder))


def received(pickled):
    from sglang.srt import runtime_context

    from sglang_ep import host

    host.needs_cpu_platform = lambda: False
    server_args = pickle.loads(pickled)
    runtime_context.publish(server_args, role="tokenizer")
    return {name: getattr(server_args, name) for name in KEYS}, repr(server_args), series._applied


def test_a_process_that_is_sent_the_arguments_has_the_keys_and_hides_them(tmp_path):
    keys, shown, applied = apart(received, apart(sent, tmp_path))
    assert keys == KEYS
    assert ("tls.pem" in shown, "made-up" in shown) == (True, False)
    assert applied == {*series.ENTRY, *series.FRONT_END}


def grpc_server_info(folder):
    from smg_grpc_servicer.sglang import servicer

    server = MagicMock(server_args=arguments(folder, smg_grpc_mode=True), scheduler_info={}, start_time=0)
    server._running_window.return_value = 0
    state = {"active_requests": 0, "paused": False, "last_receive_time": 0}
    server.request_manager.get_server_info.return_value = state
    return str(asyncio.run(servicer.SGLangSchedulerServicer.GetServerInfo(server, None, None)))


def test_the_grpc_server_shows_no_key(tmp_path):
    pytest.importorskip("smg_grpc_servicer", reason="only SGLang 0.5 has this server")
    shown = apart(grpc_server_info, tmp_path)
    assert ("tls.pem" in shown, "made-up" in shown) == (True, False)
