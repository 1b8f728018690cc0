"""`twostroke doctor`: what this host can move pages over, and why a pair of workers cannot."""
