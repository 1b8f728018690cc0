"""What becomes of SGLang's environment variables on a worker. A flag that is given comes first."""

import math
from collections.abc import Mapping
from typing import Any

from ...common.errors import SetupError
from ...common.net.address import bare_host, is_wildcard

_HAND_OFF = "SGLANG_DISAGGREGATION_"
_BOOTSTRAP, _WAITING = f"{_HAND_OFF}BOOTSTRAP_TIMEOUT", f"{_HAND_OFF}WAITING_TIMEOUT"
_INTERVAL, _MISSES = f"{_HAND_OFF}HEARTBEAT_INTERVAL", f"{_HAND_OFF}HEARTBEAT_MAX_FAILURE"
_LEAST_HAND_OFF_TIMEOUT_S = 2.0
_HOSTS = ("SGLANG_HOST_IP", "HOST_IP")
_PAGES = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"

SECONDS = {
    "SGLANG_HEALTH_CHECK_TIMEOUT": "health_generate_timeout",
    "SGLANG_REQ_WAITING_TIMEOUT": "first_token_timeout_secs",
    "SGLANG_REQ_RUNNING_TIMEOUT": "request_timeout_secs",
    "SGLANG_TIMEOUT_KEEP_ALIVE": "keep_alive_timeout",
}
IGNORED = (
    f"{_HAND_OFF}QUEUE_SIZE",
    f"{_HAND_OFF}THREAD_POOL_SIZE",
    f"{_HAND_OFF}BOOTSTRAP_ENTRY_CLEANUP_INTERVAL",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
    "SGLANG_PP_LAYER_PARTITION",
)
DERIVED = {  # for the manual
    (_BOOTSTRAP,): "`--disaggregation-timeout` on prefill",
    (_WAITING,): "`--disaggregation-timeout` on decode",
    (_INTERVAL, _MISSES): "Their product is `--disaggregation-timeout` on decode, if it is the shorter",
    _HOSTS: "`--advertise-host`, if `--host` is a wildcard",
    (_PAGES,): "`--hicache-storage-path`, if pages are stored in files",
}


def read_variables(environ: Mapping[str, str], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Takes the settings that flags gave. Returns those that variables give, and the warnings."""
    values: dict[str, Any] = {}
    for variable, name in SECONDS.items():
        if seconds := _positive(environ, variable):
            values[name] = math.ceil(seconds) if name == "keep_alive_timeout" else seconds
    mode = given.get("disaggregation_mode")
    timeouts = [] if mode == "decode" else [_positive(environ, _BOOTSTRAP)]
    if mode != "prefill":
        interval, misses = _positive(environ, _INTERVAL), _positive(environ, _MISSES)
        timeouts += [_positive(environ, _WAITING), (interval or misses) and (interval or 5) * (misses or 2)]
    if shortest := min(filter(None, timeouts), default=None):
        values["disaggregation_timeout"] = max(shortest, _LEAST_HAND_OFF_TIMEOUT_S)
    host = next(filter(None, map(environ.get, _HOSTS)), None)
    if host and is_wildcard(given.get("host", "")):
        values["advertise_host"] = bare_host(host)
    if environ.get(_PAGES) and given.get("hicache_storage_backend") in ("file", "nixl"):
        values["hicache_storage_path"] = environ[_PAGES]
    return values, [
        f"{name} has no effect: it only tunes SGLang's internals" for name in IGNORED if name in environ
    ]


def _positive(environ: Mapping[str, str], variable: str) -> float | None:
    """SGLang turns a deadline off with -1."""
    try:
        if not math.isfinite(value := float(environ.get(variable) or 0)):
            raise ValueError
    except ValueError:
        raise SetupError(f"{variable} must be a number, not {environ[variable]!r}") from None
    return value if value > 0 else None
