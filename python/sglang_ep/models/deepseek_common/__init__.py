"""What the DeepSeek model files share, and the blocks that they are built from."""
