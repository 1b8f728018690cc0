"""One file for each model family, their base class in `decoder.py`, and the reading of config.json."""
