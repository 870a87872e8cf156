"""Gives a tokenizer worker two minutes to answer uvicorn, unless `SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT` is set.

Why: a worker answers only once it has imported SGLang, which on a few busy cores takes more than the 10 s that it has.
uvicorn then kills it and starts another, for ever.

Drop when: SGLang's workers answer before their imports.
"""

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.assign("sglang.srt.environ.envs.SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT.default", 120)
