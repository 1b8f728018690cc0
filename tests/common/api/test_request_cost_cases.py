"""Every request field must have a case in the cost benchmark, or be listed as having a fixed size."""

import pytest

from twostroke.benchmarks.request_cost_cases import CASES, FIXED_SIZE_FIELDS
from twostroke.benchmarks.request_cost_image_cases import IMAGE_CASES
from twostroke.router.workers.registration import MAX_JOIN_BYTES

# The router reads at most `MAX_JOIN_BYTES` of these routes' bodies, whatever their fields are.
SMALL_BODY_ROUTES = ("/workers", "/register", "/workers/{worker_id}/role", "/pools")


def fields_in_schema(node):
    if isinstance(node, list):
        return set().union(*map(fields_in_schema, node))
    if not isinstance(node, dict):
        return set()
    properties = node.get("properties", {})
    children = [*properties.values(), node.get("items"), node.get("anyOf")]
    return set(properties) | fields_in_schema(children)


def fields_in_body(node):
    if isinstance(node, list):
        return set().union(*map(fields_in_body, node[:2]))
    return (
        set(node).union(*map(fields_in_body, list(node.values())[:20])) if isinstance(node, dict) else set()
    )


@pytest.fixture(scope="module")
def body_schemas(shared_front):
    _, document = shared_front.router.call("GET", "/openapi.json")
    return {
        path: operation["requestBody"]["content"]["application/json"]["schema"]
        for path, operations in document["paths"].items()
        for operation in operations.values()
        if "requestBody" in operation
    }


def test_every_field_of_every_route_has_a_case_or_a_fixed_size(body_schemas):
    bodies = [case.make_body(lambda full: 1) for case in (*CASES, *IMAGE_CASES) if case.make_body]
    sent = set().union(*map(fields_in_body, bodies))
    declared = {path: fields_in_schema(schema) for path, schema in body_schemas.items()}
    assert {"top_logprobs", "arguments"} <= declared["/v1/chat/completions"]
    missing = {
        (path, field)
        for path, fields in declared.items()
        if path not in SMALL_BODY_ROUTES
        for field in fields - sent - FIXED_SIZE_FIELDS
    }
    assert not missing
    assert set().union(*declared.values()) >= FIXED_SIZE_FIELDS


def test_every_route_with_a_large_body_has_a_case(body_schemas):
    with_a_case = {case.path.removeprefix("/v1") for case in CASES}
    routes = {path.removeprefix("/v1") for path in body_schemas if path not in SMALL_BODY_ROUTES}
    assert routes <= with_a_case


@pytest.mark.parametrize("path", SMALL_BODY_ROUTES)
def test_the_other_routes_refuse_a_large_body(shared_front, path):
    status, _ = shared_front.router.call("POST", path.format(worker_id="w"), b" " * (MAX_JOIN_BYTES + 1))
    assert status == 413
