"""Images in the engine: preprocessing, the vision tower, its cached outputs, and their way into a step."""
