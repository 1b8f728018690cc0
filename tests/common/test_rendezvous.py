"""Rank 0 notices that another rank has frozen, whatever that rank did last."""

import queue
import subprocess
import sys

from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.distributed import rendezvous
from twostroke.common.net.address import ANY_PORT, Address

FOLLOWER = """
import os, signal, sys
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.distributed.rendezvous import join_ranks
from twostroke.common.net.address import Address

ranks = join_ranks(Address("127.0.0.1", int(sys.argv[1])), 1, 2, NO_KEY, print)
ranks.gather(None, None)
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_rank_that_freezes_right_after_a_message_is_reported(monkeypatch):
    """An attention rank sends a message for every step, so this is how a busy one freezes."""
    monkeypatch.setattr(rendezvous, "SILENCE_S", 2.0)
    (sock, port), reasons = rendezvous.listen_for_ranks("127.0.0.1", ANY_PORT, NO_KEY), queue.Queue()
    with subprocess.Popen([sys.executable, "-c", FOLLOWER, str(port)]) as follower:
        try:
            rendezvous.await_ranks(sock, Address("127.0.0.1", port), 2, reasons.put).gather(None, None)
            assert reasons.get(timeout=30).startswith("rank 1 has ended, or has been silent")
        finally:
            follower.kill()
