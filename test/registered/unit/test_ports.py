import subprocess
import sys

from devtools.ports import PORTS, free_port


def test_no_port_is_one_that_a_server_derives_from_another_or_draws_itself():
    derived = {port + offset for port in PORTS for offset in (*range(1, 7), *range(233, 240))}
    assert not derived & set(PORTS)
    assert not (derived | set(PORTS)) & {*range(15000, 17001), *range(22000, 65536)}


def test_a_port_that_is_not_yet_bound_is_given_to_nobody_else():
    ours = {free_port() for _ in range(32)}
    program = "from devtools.ports import free_port; print(*(free_port() for _ in range(400)))"
    theirs = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.split()
    assert len(ours) == 32
    assert not ours & set(map(int, theirs))
