"""Runs a real Prometheus that scrapes the pods, and a fake prometheus-adapter that applies our rules."""

import json
import re
from urllib.parse import urlencode

import yaml
from aiohttp import web

from twostroke.common.config.server import ServerSettings

from ..servers.certificates import write_certificate
from ..servers.fake_servers import AppServer
from ..servers.processes import get_json
from .control_plane import DEPLOY

GROUP, VERSION = "custom.metrics.k8s.io", "v1beta1"
_PROMETHEUS = "127.0.0.1:9090"
_POD = "__meta_kubernetes_pod"


def query(expression):
    """Returns the labels and the value of each series that a PromQL expression selects."""
    found = get_json(f"http://{_PROMETHEUS}/api/v1/query?{urlencode({'query': expression})}")
    return [(each["metric"], float(each["value"][1])) for each in found["data"]["result"]]


def start_prometheus(plane):
    """Starts a Prometheus that finds pods by their annotations, as its official chart does."""
    address = {"source_labels": [f"{_POD}_ip", f"{_POD}_annotation_prometheus_io_port"], "separator": ":"}
    job = {
        "job_name": "pods",
        "scrape_interval": "1s",
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(plane.home / "kubeconfig")}],
        "relabel_configs": [
            {"source_labels": [f"{_POD}_annotation_prometheus_io_scrape"], "regex": "true", "action": "keep"},
            address | {"target_label": "__address__"},
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {"source_labels": [f"{_POD}_name"], "target_label": "pod"},
        ],
    }
    (plane.home / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    files = ("--config.file=prometheus.yml", "--storage.tsdb.path=series")
    return plane.spawn("prometheus", *files, f"--web.listen-address={_PROMETHEUS}")


def start_adapter(plane):
    """Serves the custom metrics API from the rules in prometheus-adapter.yaml, and registers it."""
    values = yaml.safe_load((DEPLOY / "kubernetes" / "prometheus-adapter.yaml").read_text())
    rules = {rule["seriesQuery"].partition("{")[0]: rule for rule in values["rules"]["custom"]}

    async def resources(_):
        kind = {"singularName": "", "namespaced": True, "kind": "MetricValueList", "verbs": ["get"]}
        listed = [{"name": f"pods/{name}"} | kind for name in rules]
        return web.json_response(
            {
                "kind": "APIResourceList",
                "apiVersion": "v1",
                "groupVersion": f"{GROUP}/{VERSION}",
                "resources": listed,
            }
        )

    async def of_pods(request):
        namespace, name = request.match_info["namespace"], request.match_info["metric"]
        label = {each["resource"]: key for key, each in rules[name]["resources"]["overrides"].items()}
        pods = plane.call("GET", f"/api/v1/namespaces/{namespace}/pods?{request.rel_url.raw_query_string}")
        names = "|".join(pod["metadata"]["name"] for pod in pods["items"])
        matchers = f'{label["namespace"]}="{namespace}",{label["pod"]}=~"{names}"'
        parts = {"Series": name, "LabelMatchers": matchers, "GroupBy": label["pod"]}
        expression = re.sub(r"<<\.(\w+)>>", lambda found: parts[found[1]], rules[name]["metricsQuery"])
        items = [
            {
                "describedObject": {"kind": "Pod", "namespace": namespace, "name": labels[label["pod"]]},
                "metricName": name,
                "value": f"{round(1000 * value)}m",
            }
            for labels, value in query(expression)
        ]
        return web.json_response(
            {"kind": "MetricValueList", "apiVersion": f"{GROUP}/{VERSION}", "items": items}
        )

    app, root = web.Application(), f"/apis/{GROUP}/{VERSION}"
    app.router.add_get(root, resources)
    app.router.add_get(root + "/namespaces/{namespace}/pods/*/{metric}", of_pods)
    server = AppServer(app, settings=ServerSettings(**write_certificate(plane.home)))
    plane.callback(server.close)
    service = {"metadata": {"name": "adapter"}, "spec": {"type": "ExternalName", "externalName": "localhost"}}
    plane.call("POST", "/api/v1/namespaces/default/services", service)
    spec = {"group": GROUP, "version": VERSION, "groupPriorityMinimum": 100, "versionPriority": 100}
    spec["service"] = {"namespace": "default", "name": "adapter", "port": server.address.port}
    api = {"metadata": {"name": f"{VERSION}.{GROUP}"}, "spec": spec | {"insecureSkipTLSVerify": True}}
    plane.call("POST", "/apis/apiregistration.k8s.io/v1/apiservices", api)
