"""`twostroke status`, which prints a router's status report in a terminal."""
