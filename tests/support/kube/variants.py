"""Sets of Helm values that together reach every branch of the chart's templates."""

_SCALED = {"autoscaling": {"enabled": True}}
_RDMA = {"enabled": True, "resources": {"rdma/hca": 1}}

VARIANTS = {
    "rdma": {
        "rdma": _RDMA | {"networks": "fabric-0,fabric-1"},
        "workers": {
            "gpus": 4,
            "resources": {"limits": {"memory": "64Gi"}},
            "args": ["--max-total-tokens", 2000000],
        },
        "decode": {
            "replicas": 0,
            "gpus": 2,
            "args": ["--page-size=32"],
            "podSpec": {"nodeSelector": {"pool": "decode"}},
        },
        "modelVolume": {"nfs": {"server": "files", "path": "/models"}},
    },
    "host network": {
        "rdma": _RDMA | {"ipcLock": False},
        "hostNetwork": True,
        "workers": {"maxSurge": 0, "maxUnavailable": "25%", "env": [{"name": "MC_GID_INDEX", "value": "3"}]},
        "networkPolicy": {"enabled": False},
        "disruptionBudget": {"enabled": False},
    },
    "ipv6": {
        "ipv6": True,
        "allowedPeers": ["fd00:1::/64", "10.0.0.0/8"],
        "networkPolicy": {"clients": [], "scrapers": []},
        "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
        "router": {"preStopSeconds": 0, "podAnnotations": {"a": "b"}, "env": [{"name": "A", "value": "b"}]},
    },
    "several hosts": {
        "workers": {"hosts": 2, "gpus": 8},
        "rdma": _RDMA,
        "prefill": _SCALED,
        "decode": _SCALED,
    },
    "keda": {
        "autoscaler": {"kind": "keda", "prometheusUrl": "http://prometheus.monitoring:9090"},
        "prefill": _SCALED | {"gpus": 0, "replicas": 2},
        "decode": _SCALED | {"hosts": 2},
        "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "image": {"router": "router:test", "worker": "worker:test", "pullSecrets": ["a", "b"]},
    },
}
