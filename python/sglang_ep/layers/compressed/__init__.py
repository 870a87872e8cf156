"""DeepSeek-V4's attention state, on any device: a window of recent tokens, and compressed entries for the rest."""

ATTENTION_BACKEND = "compressed"

# Tokens per entry: the two ratios that SGLang's pool supports. Sparse entries overlap, and have an indexer.
SPARSE_RATIO, HEAVY_RATIO = 4, 128
