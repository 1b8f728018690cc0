"""A real Kubernetes control plane in a private network, with stand-ins for what would run on its nodes."""
