"""Runs a whole cluster in one process on a virtual clock, without torch, sockets or threads.

The router, the engine loops, the schedulers and the hand-off are the real code, and the real builders wire
them together. This package replaces only the clock and the network. The caller supplies each worker's
executor and KV transport: `deploy/plan` supplies ones that take the times of a measured profile, and
`tests/support/simulation` supplies ones that inject faults and check every token.

Most stand-ins derive from the class that they replace, so that the type checker keeps the two alike.
"""
