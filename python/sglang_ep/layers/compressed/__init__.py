"""DeepSeek-V4's attention state, on any device: a window of recent tokens, and compressed entries for the rest."""

ATTENTION_BACKEND = "compressed"

# Tokens to an entry. These are the ones that SGLang's pool has. Sparse entries overlap, and have an indexer.
SPARSE_RATIO, HEAVY_RATIO = 4, 128
