"""The expert-parallel MoE layer: dispatch, compute, combine."""
