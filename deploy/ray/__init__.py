"""`up --ray`: workers on the nodes of a Ray cluster. Only `workers.py` and what it imports need Ray."""
