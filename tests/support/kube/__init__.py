"""A real Kubernetes control plane in a private network, with a fake kubelet that runs pods as processes."""
