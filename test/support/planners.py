"""Make a test's steps wait for the planners, which a server's never do."""


def finish_plans(rank):
    """Wait until the plans that a `Rank` has asked for have reached it."""
    for thread in rank.ranks._threads.values():
        thread.submit(int).result()


def plan_in_one_step(*_):
    return 1
