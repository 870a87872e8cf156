"""The layers that our model files are built from."""
