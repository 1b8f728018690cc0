"""The layers from which each model family is composed."""
