"""The CUDA kernels of speculative decoding. SGLang has each in Triton too, for another device."""

from sglang.kernels.ops.speculative import spec_tree, tree


def _respelt(in_triton):
    return lambda **arguments: in_triton(
        **{name.replace("retrive", "retrieve"): each for name, each in arguments.items()}
    )


def install():
    tree.verify_tree_greedy = _respelt(spec_tree.verify_tree_greedy_triton)
