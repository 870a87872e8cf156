"""The parts that our model files share."""
