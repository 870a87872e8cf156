import gc
import os

import cloudpickle
import pytest

from devtools import forks
from devtools.server import ADMIN_KEY, LOOPBACK
from sglang_ep.kernels.cpu.threads import use_threads

os.environ.update(LOOPBACK, SGLANG_ADMIN_API_KEY=ADMIN_KEY)
# Otherwise each process that imports Humming starts two more, which import torch to build what only a GPU runs.
os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
pytest.register_assert_rewrite("support")

# These take longest, and start first, so that no worker is left alone with one at the end.
_LONGEST_FILES = ("test_servers.py", "test_pretended.py", "test_stock_block.py", "test_disaggregation.py")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def order(item):
        # pytest groups tests by a parameter's position, which differs among those that share a server of the table.
        table_row = item.callspec.params.get("table_row", "") if hasattr(item, "callspec") else ""
        return item.path.name not in _LONGEST_FILES, item.path not in slow_files, item.path, table_row

    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=order)


def pytest_collection_finish(session):
    # A rank cannot import a test file, so the functions that it is sent from one travel whole.
    for module in {item.module for item in session.items}:
        cloudpickle.register_pickle_by_value(module)
    if any(item.get_closest_marker("slow") for item in session.items):
        forks.preload_sglang()
    # Ranks keep the cores busy, and each of a small model's many operations would wait for a second thread's turn.
    use_threads(1)
    # Otherwise the collector would keep walking all that the imports have made.
    gc.freeze()
