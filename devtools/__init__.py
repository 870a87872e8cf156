"""Scripts for working on sglang-ep. They are not part of the package."""
