"""Loads the Grafana dashboard and the alert rules, and runs promtool and a real Prometheus on them."""

import contextlib
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import yaml

from ..servers.clusters import free_port
from ..servers.processes import get_json, status_of, wait_until

ROOT = Path(__file__).parents[3]
RULES = ROOT / "deploy" / "monitoring" / "alerts.yml"
DASHBOARD = json.loads(RULES.with_name("dashboard.json").read_text())
RANK_PANELS = DASHBOARD["panels"][-5:]  # Their labels and series need workers with DP attention.
ALERTS = {
    rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
}
ALERTS_PAGE = (ROOT / "docs" / "operate" / "monitoring.md").read_text()
METRICS_PAGE = (ROOT / "docs" / "reference" / "metrics.md").read_text()


def filled(expression):
    """Replaces Grafana's variables in a dashboard query."""
    variables = {"$job": "a", "$instance": ".+", "$__rate_interval": "5m"}
    return re.sub(r"\$\w+", lambda found: variables[found[0]], expression)


def legends_of(panel, query):
    """Returns the legend of each series that a panel would show."""
    return [
        re.sub(r"{{(\w+)}}", lambda found, each=series: each["metric"][found[1]], target["legendFormat"])
        for target in panel.get("targets", ())
        for series in query(filled(target["expr"]))
    ]


def promtool(*arguments, text=None):
    """Runs promtool. Returns its output if it fails, and otherwise an empty string."""
    result = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True)
    return (result.stdout + result.stderr).strip() if result.returncode else ""


@contextlib.contextmanager
def prometheus(folder, urls):
    """Scrapes the URLs, and yields a function that runs a query. Start it in a private network namespace."""
    targets = [{"targets": [urlsplit(url).netloc for url in urls]}]
    config = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "a", "static_configs": targets}],
    }
    (folder / "config.yml").write_text(json.dumps(config | {"rule_files": [str(RULES)]}))
    address = f"127.0.0.1:{free_port()}"
    flags = "--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"

    def query(expression):
        wait_until(lambda: status_of(f"http://{address}/-/ready") == 200)
        return get_json(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")["data"]["result"]

    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()
