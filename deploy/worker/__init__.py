"""The engine process of one rank, and the builders that wire its parts together.

`main.py` is the entry point. `start_rank.py` loads the model and opens the real sockets. `build_engine.py`
and `build_handoff.py` take the clock, the sockets and the transport as arguments and import no torch, so the
simulator runs them too.
"""
