"""HiCache's storage tier: the record format, and the back ends for files and Redis."""
