"""`twostroke status`: the cluster at a glance."""
