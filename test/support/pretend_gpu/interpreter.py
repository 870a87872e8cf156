"""Run each Triton kernel that has no stand-in as it is written, under Triton's interpreter."""

import dataclasses
import functools
from types import SimpleNamespace

from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from triton.runtime import interpreter

from support.pretend_gpu.tensors import launch


def install():
    kernel, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    interpret, patch_language = kernel.run, interpreter._patch_lang
    kernel.run = lambda *args, **options: launch(interpret, *args, **options)
    # The interpreter cannot run this one's masks on Triton 3.9. SGLang has it in torch too.
    VocabParallelEmbedding._use_triton_embedding = lambda *_: False
    # The rest only saves time. Nothing is compiled here, so the language can stay patched.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    @functools.cache
    def patch_once(function):
        patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
