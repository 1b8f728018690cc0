"""The formats in which checkpoints store a matrix. Each serves linear layers and experts alike."""
