"""Requests that schemathesis generates from the servers' OpenAPI documents get no 5xx and do not hang.

A request body can hold an address that the server connects to, so the cluster runs in an empty network
namespace.

For a longer run: `FUZZ_SEED=2 FUZZ_EXAMPLES=300 pytest tests/cluster/test_fuzz.py --timeout 0`.
"""

import collections
import os

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode

from support.servers.clusters import CPU, Cluster, generate, wait_until_empty, workers_of
from support.system import namespaces

pytestmark = pytest.mark.system  # a network namespace

SEED, EXAMPLES = int(os.environ.get("FUZZ_SEED", 1)), int(os.environ.get("FUZZ_EXAMPLES", 6))
HANG_S = 60


@pytest.fixture(scope="module")
def cluster(tiny_model):
    flags = (*CPU, "--max-total-tokens", 4096, "--context-length", 48)
    with (
        namespaces.private() as host,
        host.entered(),
        Cluster(tiny_model("llama"), *flags, decode=("--disaggregation-timeout", 3)) as cluster,
    ):
        yield cluster


def names_a_peer(case):
    return isinstance(case.body, dict) and case.body.get("bootstrap_room") is not None


def shortened(example):
    """Returns the example with its token limits set to 3."""
    if not isinstance(example, dict):
        return example
    return {name: 3 if name.startswith("max_") else shortened(each) for name, each in example.items()}


def one_field_at_a_time(example, body):
    """Yields the valid example with each generated field in turn.

    Most generated bodies are refused for one bad field, so their other fields would never be exercised.
    """
    if isinstance(example, dict) and isinstance(body, dict):
        for name, value in body.items():
            for each in (value, *one_field_at_a_time(example.get(name), value)):
                yield example | {name: each}


def fuzz(server, operation):
    """Sends generated requests to one route, and returns the number of replies with each status."""
    statuses = collections.Counter()
    content = operation.definition.raw.get("requestBody", {}).get("content", {})
    example = shortened(content.get("application/json", {}).get("example"))

    def send(case, body):
        case.body = body
        response = case.call(timeout=HANG_S)
        statuses[response.status_code] += 1
        # A decode worker rightly fails a request that names a prefill worker which does not exist.
        excused = (503, 504) if server.args[0] == "decode" and names_a_peer(case) else ()
        assert response.status_code < 500 or response.status_code in excused, response.text
        assert b'data: {"error"' not in response.content or b'"code":400' in response.content, response.text

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
    def run(case):
        for body in (case.body, *one_field_at_a_time(example, case.body)):
            send(case, body)
        if example and "worker_id" in (case.path_parameters or {}):  # a generated id never exists
            for worker in workers_of(server)[:2]:
                real = {"path_parameters": {"worker_id": worker["id"]}, "media_type": "application/json"}
                for each in (example, case.body):
                    send(operation.Case(**real), each)

    run()
    return statuses


@pytest.mark.parametrize("name", ["decode", "router"])
def test_no_request_gets_a_server_error_or_hangs(cluster, name):
    server = getattr(cluster, name)
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema.validate()
    for operation in (result.ok() for result in schema.get_all_operations()):
        statuses = fuzz(server, operation)
        print(operation.label, dict(statuses))
        if operation.body:
            assert statuses[400] and (statuses[200] or statuses[202]), f"{operation.label}: {statuses}"
    assert len(generate(cluster.router, [5, 6, 7], 4)) == 4
    wait_until_empty(cluster.prefill, cluster.decode)
    assert "Traceback" not in cluster.prefill.log + cluster.decode.log + cluster.router.log
