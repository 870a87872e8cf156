"""Run functions on ranks that each have a pretended H100. SGLang is imported once, for all of them."""

import importlib
import os
from tempfile import TemporaryDirectory

import cloudpickle

from devtools.forks import CONTEXT
from devtools.interpreter import interpreted
from devtools.ranks import run_ranks
from support.pretend_gpu.launches import RANKS

_PRELOAD = "support.pretend_gpu.preload"


def on_pretended_gpus(jobs):
    """jobs: by name, a function of the rank, which has to set up torch's default process group.

    Returns by name each rank's result, or the exception that says which rank failed.
    """
    # As bytes, since only the ranks can import what a job needs.
    with TemporaryDirectory() as home:
        return interpreted(_run_all, {name: cloudpickle.dumps(job) for name, job in jobs.items()}, home)


def _run_all(jobs, home):
    # GPU libraries keep caches in the home folder, which a real GPU must not inherit.
    os.environ.update(HOME=home, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
    CONTEXT.set_forkserver_preload(["devtools.ranks", _PRELOAD])
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = run_ranks(RANKS, _run, job, group=False)
        except RuntimeError as failure:
            results[name] = failure
    return results


def _run(rank, job):
    # The fork server has done this, unless it has met an ImportError, which it hides.
    importlib.import_module(_PRELOAD)
    importlib.import_module("support.pretend_gpu.tensors").install()
    return cloudpickle.loads(job)(rank)
