import os

import pytest

from devtools.server import LOOPBACK

os.environ.update(LOOPBACK)
pytest.register_assert_rewrite("support")
