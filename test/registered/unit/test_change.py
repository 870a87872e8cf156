import numpy as np

from sglang_ep.planning.loads import windows_since_change

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.dirichlet(np.ones(64), 2)


def kept(*shares):
    loads = np.stack([RNG.multinomial(10_000 * each.any(), each) for each in shares])
    return windows_since_change(loads[:, None])[:, 0].astype(int).tolist()


def test_the_windows_before_the_last_abrupt_change_are_dropped():
    assert kept(*[FIRST] * 6, SECOND, SECOND) == [0] * 6 + [1, 1]
    assert kept(*[FIRST] * 6, (FIRST + SECOND) / 2, SECOND) == [0] * 7 + [1]


def test_noise_a_load_that_always_turns_and_a_window_with_no_routes_are_no_change():
    assert kept(*[FIRST] * 8) == kept(*[FIRST, SECOND] * 4) == kept(*[FIRST] * 7, 0 * FIRST) == [1] * 8
