"""Ties a process's life to its parent's. Servers, workers and the warm-up's compiler processes use it."""

import ctypes

_PR_SET_PDEATHSIG = 1


def signal_when_orphaned(number: int) -> None:
    """Asks Linux to send this signal when the parent dies.

    That works even if this process is suspended.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
