"""The rendezvous of an engine's TP and PP ranks, and the ZMQ link between rank 0 and the others."""
