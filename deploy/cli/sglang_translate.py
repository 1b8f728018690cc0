"""Rewrites a command line that was written for SGLang into our own flags.

What becomes of SGLang's environment variables on a worker. A flag that is given comes first.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ...common.errors import SetupError
from ...common.net.address import bare_host, is_wildcard
from .sglang_flags import VALUES, Ignored, Refused, Renamed, Rule

_NEW_ROUTER_PORT = "30000"


@dataclass
class _Given:
    flag: str
    values: list[str] = field(default_factory=list)
    is_joined: bool = False  # written with `=`, which lets a value begin with a dash

    def words(self) -> list[str]:
        return (
            [f"{self.flag}={self.values[0]}", *self.values[1:]]
            if self.is_joined
            else [self.flag, *self.values]
        )


def translate(
    words: list[str], ours: Mapping[str, str], theirs: Mapping[str, Rule]
) -> tuple[list[str], list[str]]:
    """Returns the words and the warnings. `ours` maps every spelling of our flags to its first."""
    leading, flags = _split(words, ours)
    kept, warnings = [], []
    for given in flags:
        given.flag = _whole_name(given.flag, ours, theirs)
        match None if given.flag in ours else rule_for(given.flag, theirs):
            case None:
                kept.append(given)
                warnings += _translate_value(given)
            case Renamed(to):
                kept.append(_Given(to, given.values, given.is_joined))
            case Ignored(note):
                warnings.append(f"{given.flag} has no effect: {note}")
            case Refused(note, harmless) if len(given.values) != 1 or given.values[0] not in harmless:
                raise SetupError(f"{given.flag} is not supported: {note}")
    if any(given.flag == "--mini-lb" for given in kept):
        blind = [
            given.flag for given in kept if given.flag.endswith("policy") and given.values == ["cache_aware"]
        ]
        warnings += [f"{flag} cache_aware acts as power_of_two: --mini-lb sees no tokens" for flag in blind]
    if theirs.get("--pd-disaggregation"):
        kept = _in_our_router_form(kept, {given.flag: given.values for given in flags})
    return leading + [word for given in kept for word in given.words()], warnings


def _split(words: list[str], ours: Mapping[str, str]) -> tuple[list[str], list[_Given]]:
    """The words before the first flag, and each flag with the words that follow it."""
    leading: list[str] = []
    flags: list[_Given] = []
    for word in words:
        flag, joined, value = word.partition("=")
        if flag.startswith("--") or flag in ours or word == "-h":
            flags.append(_Given(flag, [value] if joined else [], bool(joined)))
        else:
            (flags[-1].values if flags else leading).append(word)
    return leading, flags


def rule_for(flag: str, theirs: Mapping[str, Rule]) -> Rule | None:
    return theirs.get(flag) or next((rule for name, rule in theirs.items() if fnmatchcase(flag, name)), None)


def _whole_name(flag: str, ours: Mapping[str, str], theirs: Mapping[str, Rule]) -> str:
    """As in argparse, the start of a flag will do if no other starts that way."""
    if flag in ours or rule_for(flag, theirs):
        return ours.get(flag, flag)
    names = {ours.get(name, name) for name in (*ours, *theirs) if name.startswith(flag)}
    if len(names) > 1:
        raise SetupError(f"{flag} is ambiguous: it could be {', '.join(sorted(names)[:8])}")
    return names.pop() if names else flag


def _translate_value(given: _Given) -> list[str]:
    if given.flag not in VALUES or len(given.values) != 1:
        return []
    theirs = given.values[0].lower()
    given.values[0], note = VALUES[given.flag].get(theirs, (theirs, ""))
    return [f"{given.flag} {theirs} becomes {given.values[0]}: {note}"] if note else []


def _in_our_router_form(flags: list[_Given], values: Mapping[str, list[str]]) -> list[_Given]:
    """The older balancer takes several URLs after one flag, and the bootstrap ports after another."""
    result = [_Given("--port", [_NEW_ROUTER_PORT])] if "--pd-disaggregation" in values else []
    for given in flags:
        if (
            given.flag in ("--prefill", "--decode")
            and given.values
            and all("://" in url for url in given.values)
        ):
            result += [_Given(given.flag, [url]) for url in given.values]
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
