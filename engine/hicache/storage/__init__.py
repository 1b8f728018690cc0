"""The storage tier's record format, and its back ends: files and Redis."""
