"""Translates SGLang's command lines and environment variables into Twostroke's flags and settings.

`translate` rewrites the words before argparse sees them, using the tables in `sglang_flags.py`.
`read_variables` then supplies values for a worker's settings that no flag has set.
"""

import math
from collections.abc import Mapping
from typing import Any

from ...common.errors import SetupError
from ...common.net.address import bare_host, is_wildcard
from .rules import (
    Argument,
    Ignored,
    Refused,
    Renamed,
    Rule,
    expand_abbreviation,
    expand_suffix,
    rule_for,
    split_arguments,
)
from .sglang_flags import COUNT_FLAGS, COUNT_SUFFIXES, INTERNAL, VALUES

_SGLANG_ROUTER_PORT = "30000"


def translate(
    words: list[str], aliases: Mapping[str, str], rules: Mapping[str, Rule]
) -> tuple[list[str], list[str]]:
    """Returns the translated words, and the warnings to print. A `SetupError` names each refused flag.

    `aliases` maps each of the command's own flags to its canonical form. `rules` covers SGLang's other flags.
    """
    leading, flags = split_arguments(words)
    kept, warnings, refusals = [], [], []
    for given in flags:
        given.flag = expand_abbreviation(given.flag, aliases, rules)
        match None if given.flag in aliases else rule_for(given.flag, rules):
            case None if given.flag.endswith("api-key") and len(given.values) > 1:
                refusals.append(f"{given.flag} takes one key")  # argparse would print the second one.
            case None:
                kept.append(given)
                warnings += _translate_value(given)
            case Renamed(to):
                kept.append(Argument(to, given.values, given.is_joined))
            case Ignored(note):
                warnings.append(f"{given.flag} has no effect: {note}")
            case Refused(note) as rule if not rule.allows(given.values):
                refusals.append(f"{given.flag} is not supported: {note}")
    if refusals:
        raise SetupError("\n  ".join(refusals))
    if leading and "--model-path" in aliases and all(given.flag != "--model-path" for given in kept):
        leading.insert(0, "--model-path")  # This is the form `sglang serve MODEL`.
    if any(given.flag == "--mini-lb" for given in kept):
        policy_flags = [
            given.flag for given in kept if given.flag.endswith("policy") and given.values == ["cache_aware"]
        ]
        warnings += [
            f"{flag} cache_aware acts as power_of_two: --mini-lb sees no tokens" for flag in policy_flags
        ]
    if rules.get("--pd-disaggregation"):
        kept = _translate_router_urls(kept, {given.flag: given.values for given in flags})
    return leading + [word for given in kept for word in given.words()], warnings


def _translate_value(given: Argument) -> list[str]:
    """Replaces an SGLang value, such as `--dtype half`, in place. Returns any warning."""
    if given.flag in COUNT_FLAGS:
        given.values = [expand_suffix(value, COUNT_SUFFIXES) for value in given.values]
    if given.flag not in VALUES or len(given.values) != 1:
        return []
    value = given.values[0].lower()
    given.values[0], note = VALUES[given.flag].get(value, (value, ""))
    return [f"{given.flag} {value} becomes {given.values[0]}: {note}"] if note else []


def _translate_router_urls(flags: list[Argument], values: Mapping[str, list[str]]) -> list[Argument]:
    """Rewrites the forms of SGLang's routers to one `--prefill` or `--decode` flag for each worker.

    SGLang's older load balancer takes several URLs after one flag, and their ports after
    `--prefill-bootstrap-ports`. With `--pd-disaggregation`, the default port becomes SGLang's.
    """
    result = [Argument("--port", [_SGLANG_ROUTER_PORT])] if "--pd-disaggregation" in values else []
    for given in flags:
        has_only_urls = given.values and all("://" in url for url in given.values)
        if given.flag in ("--prefill", "--decode") and has_only_urls:
            result += [Argument(given.flag, [url]) for url in given.values]
        else:
            result.append(given)
    if (ports := values.get("--prefill-bootstrap-ports")) is not None:
        prefills = [given for given in result if given.flag == "--prefill"]
        if len(ports) not in (1, len(prefills)):
            raise SetupError(
                f"--prefill-bootstrap-ports takes one port, or one for each of the {len(prefills)} "
                f"--prefill URLs, not {len(ports)}"
            )
        for index, given in enumerate(prefills):
            given.values.append(ports[index % len(ports)])
    return result


_PREFIX = "SGLANG_DISAGGREGATION_"
_BOOTSTRAP, _WAITING = f"{_PREFIX}BOOTSTRAP_TIMEOUT", f"{_PREFIX}WAITING_TIMEOUT"
_INTERVAL, _MISSES = f"{_PREFIX}HEARTBEAT_INTERVAL", f"{_PREFIX}HEARTBEAT_MAX_FAILURE"
_MIN_HAND_OFF_TIMEOUT_S = 2.0
_HOSTS = ("SGLANG_HOST_IP", "HOST_IP")
_STORAGE_DIR = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"

TIMEOUT_VARIABLES = {
    "SGLANG_HEALTH_CHECK_TIMEOUT": "health_generate_timeout",
    "SGLANG_REQ_WAITING_TIMEOUT": "first_token_timeout_secs",
    "SGLANG_REQ_RUNNING_TIMEOUT": "request_timeout_secs",
    "SGLANG_TIMEOUT_KEEP_ALIVE": "keep_alive_timeout",
}
IGNORED_VARIABLES = (
    f"{_PREFIX}QUEUE_SIZE",
    f"{_PREFIX}THREAD_POOL_SIZE",
    f"{_PREFIX}BOOTSTRAP_ENTRY_CLEANUP_INTERVAL",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
    "SGLANG_PP_LAYER_PARTITION",
)
VARIABLE_DOCS = {  # The reference page describes these variables in words.
    (_BOOTSTRAP,): "`--disaggregation-timeout` on prefill",
    (_WAITING,): "`--disaggregation-timeout` on decode",
    (
        _INTERVAL,
        _MISSES,
    ): "Their product is `--disaggregation-timeout` on decode, unless the waiting timeout is shorter",
    _HOSTS: "`--advertise-host`, if `--host` is a wildcard",
    (_STORAGE_DIR,): "`--hicache-storage-path`, if pages are stored in files",
}


def read_variables(environ: Mapping[str, str], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings that SGLang's variables supply, and the warnings.

    `given` holds the parsed flags.
    """
    values: dict[str, Any] = {}
    for variable, name in TIMEOUT_VARIABLES.items():
        if seconds := _read_positive(environ, variable):
            values[name] = math.ceil(seconds) if name == "keep_alive_timeout" else seconds
    mode = given.get("disaggregation_mode")
    timeouts = [] if mode == "decode" else [_read_positive(environ, _BOOTSTRAP)]
    if mode != "prefill":
        interval, misses = _read_positive(environ, _INTERVAL), _read_positive(environ, _MISSES)
        timeouts += [
            _read_positive(environ, _WAITING),
            (interval or misses) and (interval or 5) * (misses or 2),
        ]
    if shortest := min(filter(None, timeouts), default=None):
        values["disaggregation_timeout"] = max(shortest, _MIN_HAND_OFF_TIMEOUT_S)
    host = next(filter(None, map(environ.get, _HOSTS)), None)
    if host and is_wildcard(given.get("host", "")):
        values["advertise_host"] = bare_host(host)
    if environ.get(_STORAGE_DIR) and given.get("hicache_storage_backend") in ("file", "nixl"):
        values["hicache_storage_path"] = environ[_STORAGE_DIR]
    return values, [f"{name} has no effect: {INTERNAL.note}" for name in IGNORED_VARIABLES if name in environ]


def _read_positive(environ: Mapping[str, str], variable: str) -> float | None:
    """Returns a variable's value if it is positive, or else None. SGLang disables a timeout with -1."""
    try:
        if not math.isfinite(value := float(environ.get(variable) or 0)):
            raise ValueError
    except ValueError:
        raise SetupError(f"{variable} must be a number, not {environ[variable]!r}") from None
    return value if value > 0 else None
