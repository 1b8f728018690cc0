"""The native model families. Each file composes the layers of `engine/layers/` for one family."""
