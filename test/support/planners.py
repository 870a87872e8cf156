"""Make a test's steps wait for the planners, which a server's never do."""

import threading


def finish_plans():
    for thread in threading.enumerate():
        if thread.name == "ep-planner":
            thread.join()
