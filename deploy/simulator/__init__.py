"""Runs the real router, engine loop, scheduler and hand-off on a virtual clock, under seeded faults.

The model, the sockets and the transports are stand-ins. Most derive from the class that they replace, so that
the type checker keeps the two alike. The checks read private tables, since they are to prove those empty.
"""
