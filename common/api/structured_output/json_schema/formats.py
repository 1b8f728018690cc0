"""The regex of each `format` that Twostroke enforces. `normalise.py` treats a format as one more `pattern`.

Each regex matches only valid strings. llguidance's own do not: they allow 29 February in any year, a leap
second in any minute, and host names of any length.
"""

_HEX = "[0-9a-fA-F]"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"  # two digits, other than 00
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(\.[0-9]+)?"
_TIME = f"({_CLOCK}:[0-5][0-9]{_FRACTION}([zZ]|[+-]{_CLOCK})|23:59:60{_FRACTION}([zZ]|[+-]00:00))"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_MAIL_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
# A label with `--` as its third and fourth characters must be valid Punycode, which a regex cannot check.
_UNRESERVED_LABEL = r"([^.]{1,3}|[^.]{2}([^.-][^.]|-[^.-])[^.]*)"


def _units(first: str, second: str, third: str) -> str:
    """Matches the units of a duration, of which RFC 3339 lets none be skipped between two others."""
    last = f"[0-9]+{third}"
    middle = f"[0-9]+{second}({last})?"
    return f"([0-9]+{first}({middle})?|{middle}|{last})"


def _ipv6(with_ipv4: bool) -> str:
    """Matches eight groups, or at most seven around `::`. An IPv4 address may stand for the last two."""
    group = f"{_HEX}{{1,4}}"
    choices = [f"({group}:){{7}}{group}"] + [f"({group}:){{6}}{_IPV4}"] * with_ipv4
    for before in range(8):
        left, room = f"({group}:){{{before}}}:" if before else "::", 7 - before
        endings = [f"({group}:){{0,{room - 1}}}{group}"] if room else []
        endings += [f"({group}:){{0,{room - 2}}}{_IPV4}"] if room > 1 and with_ipv4 else []
        choices.append(left + (f"({'|'.join(endings)})?" if endings else ""))
    return f"({'|'.join(choices)})"


def _uri_character(others: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


def _uri() -> str:
    """Matches an absolute URI by RFC 3986."""
    future_address = rf"[vV]{_HEX}+\.[a-zA-Z0-9._~!$&'()*+,;=:-]+"
    host = rf"(\[({_ipv6(with_ipv4=False)}|{future_address})\]|{_uri_character('')}*)"
    authority = f"({_uri_character(':')}*@)?{host}(:[0-9]*)?"
    path, query = f"{_uri_character(':@/')}*", f"{_uri_character(':@/?')}*"
    hierarchy = f"(//{authority}(/{path})?|/?({_uri_character(':@')}{path})?)"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:{hierarchy}(\?{query})?(#{query})?"


_REGEXES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_units(*'YMD')}(T{_units(*'HMS')})?|T{_units(*'HMS')}|[0-9]+W)",
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_MAIL_LABEL}(\.{_MAIL_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(with_ipv4=True),
    "uri": _uri(),
    "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    "unknown": "(?s:.*)",  # llguidance's name for a string of any format
}
MAX_FORMAT_LENGTHS = {"hostname": 253}


def format_regexes(name: str, strict: bool) -> list[str]:
    """Returns the regexes that a string of this format must all match, or none if the format is unknown."""
    regexes = [_REGEXES[name]] if name in _REGEXES else []
    if strict and name == "hostname":
        regexes.append(rf"{_UNRESERVED_LABEL}(\.{_UNRESERVED_LABEL})*")
    return [f"^({regex})$" for regex in regexes]
