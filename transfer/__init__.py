"""Everything about a hand-off that does not depend on the engine. `prefill/` and `decode/` build on it.

- `protocol.py`, `sender_states.py` and `receiver_states.py` define the messages and the two state machines.
- `bootstrap.py`, `control.py` and `peer_exit.py` find a peer, carry the messages, and detect its exit.
- `rank_coordinator.py`, `rank_agent.py` and `reshard.py` divide each write among the ranks of both workers.
- `transports/` moves the bytes, and `checksum.py` can verify them.
"""
