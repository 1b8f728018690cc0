"""The engine process of one rank, and the functions that build its parts."""
