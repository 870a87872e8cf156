import os

import cloudpickle
import pytest

from devtools import forks
from devtools.server import ADMIN_KEY, LOOPBACK

os.environ.update(LOOPBACK, SGLANG_ADMIN_API_KEY=ADMIN_KEY)
pytest.register_assert_rewrite("support")


def pytest_collection_finish(session):
    # A rank cannot import a test file, so the functions that it is sent from one travel whole.
    for module in {item.module for item in session.items}:
        cloudpickle.register_pickle_by_value(module)
    if any(item.get_closest_marker("slow") for item in session.items):
        forks.preload_sglang()
