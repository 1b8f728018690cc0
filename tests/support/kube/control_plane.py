"""Starts etcd, the API server, the controller manager and the scheduler, and talks to them."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess
import sys
from pathlib import Path

from ..servers.processes import START_TIMEOUT_S, wait_until

TOOLS = Path(sys.prefix) / "tools" / "kubernetes" / "bin"
DEPLOY = Path(__file__).parents[3] / "deploy"
CHART = DEPLOY / "kubernetes" / "chart"
PORT = 6443
_CONTROLLERS = (
    "deployment,replicaset,endpointslice,serviceaccount,garbagecollector,horizontalpodautoscaling,disruption"
)


def environment(home):
    """Returns an environment with none of the user's settings, so that no tool finds a real cluster."""
    assert TOOLS.is_dir(), f"`make tools` installs {TOOLS}"
    return {"PATH": str(TOOLS), "HOME": str(home), "KUBECONFIG": str(home / "kubeconfig"), "GOGC": "400"}


def run_tool(home, *command, given=None, check=True):
    """Runs helm or kubectl. `given` goes to its standard input, as JSON unless it is a string."""
    text = given if isinstance(given, str) else json.dumps(given)
    result = subprocess.run(
        list(map(str, command)),
        input=text,
        env=environment(home),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
    return result


class ControlPlane(contextlib.ExitStack):
    """The control plane's processes. Create and use it in a private network namespace with address `host`."""

    def __init__(self, home, host):
        super().__init__()
        self.home, self.host = home, host
        self.certificate = home / "certs" / "apiserver.crt"
        self._token = secrets.token_hex(16)

    def start_api_server(self):
        key, tokens, etcd = self.home / "accounts.key", self.home / "tokens.csv", "http://127.0.0.1:2379"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,1,system:masters\n")
        cluster = {"server": f"https://{self.host}:{PORT}", "certificate-authority": str(self.certificate)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self.home / "kubeconfig").write_text(json.dumps(kubeconfig))
        self.spawn(
            "etcd", "--data-dir=etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"
        )
        server = self.spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--cert-dir=certs",
            f"--advertise-address={self.host}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24,fd00:96::/112",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
        )

        def is_ready():
            assert server.poll() is None, (self.home / "kube-apiserver.log").read_text()
            with contextlib.suppress(OSError), self.open("GET", "/readyz") as response:
                return response.status == 200

        wait_until(self.certificate.exists, START_TIMEOUT_S)
        self._tls = wait_until(self._load_certificate)
        wait_until(is_ready, START_TIMEOUT_S)
        wait_until(lambda: self.call("GET", "/api/v1/namespaces/default"))  # which /readyz does not wait for

    def start_controllers(self):
        shared = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
        period = "--horizontal-pod-autoscaler-sync-period=2s"
        self.spawn("kube-controller-manager", *shared, f"--controllers={_CONTROLLERS}", period)
        self.spawn("kube-scheduler", *shared)

    def spawn(self, *command):
        """Starts a process that ends with the control plane, and logs to a file in `home`."""
        with (self.home / f"{Path(command[0]).name}.log").open("wb") as log:
            process = subprocess.Popen(
                command, env=environment(self.home), cwd=self.home, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def run(self, *command, **options):
        return run_tool(self.home, *command, **options)

    @contextlib.contextmanager
    def open(self, method, path, body=None, token=None):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": kind}
        with contextlib.closing(
            http.client.HTTPSConnection(self.host, PORT, context=self._tls)
        ) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            with connection.getresponse() as response:
                yield response

    def call(self, method, path, body=None):
        """Calls the API server directly, which is faster than kubectl. Returns None for a 404."""
        with self.open(method, path, body) as response:
            answer = json.load(response)
        assert response.status < 300 or response.status == 404, f"{method} {path}: {answer}"
        return None if response.status == 404 else answer

    def _load_certificate(self):
        with contextlib.suppress(ssl.SSLError):  # it is half written
            return ssl.create_default_context(cafile=self.certificate)
