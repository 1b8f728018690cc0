"""Decodes the JSON of request bodies, within limits on its structure.

The JSON parser holds the GIL, so `JsonBudget` counts a text's containers, keys and values before parsing it.
The JSON schemas in a request are then decoded a second time by `decode_exactly`, because rounding a bound
such as `maximum` to float64 would change which outputs the schema allows.
"""

import contextlib
import json
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import msgspec

from ..errors import ApiError
from ..text.token_ids import MAX_SHARED_TOKEN_ID, shared_token_id
from .body_budget import LARGE_BODY_BYTES, check_text_size
from .long_strings import lift_long_strings

MAX_NESTING = 64  # OpenAI allows a schema 10 levels of objects, and each can take 5 levels of JSON
MAX_CONTAINERS = 2**18
MAX_KEYS = 2**18
MAX_STRINGS = 2**20  # keys included
MAX_VALUES = 2**19  # apart from token ids
MAX_VALUES_WITH_TOKEN_IDS = 2**22
MAX_FLOATS = 2**17  # these take ten times as long as integers to parse and to print
_CHARS_PER_FLOAT = 32  # a longer number of any kind counts as several floats
_LARGE_TEXT_CHARS = 2**20
_SLICE_CHARS = 2**16

INVALID_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what msgspec's decoder can raise

T = TypeVar("T")


class JsonBudget:
    """The limits of one request, which its body shares with any JSON inside the body's strings.

    Each method raises a 400 that names the limit that was exceeded.
    """

    def __init__(self) -> None:
        self._containers = self._keys = self._strings = self._values = self._floats = 0
        self._max_values = MAX_VALUES_WITH_TOKEN_IDS
        self._is_large = False
        self._lifted_strings: dict[str, str] = {}

    def parse_body(self, body: bytes) -> dict[str, Any]:
        """Parses a body that must be a JSON object."""
        too_deep = f"the body is nested deeper than the limit of {MAX_NESTING} levels"
        encoding = json.detect_encoding(body)
        if len(body) > LARGE_BODY_BYTES and encoding.startswith("utf-8"):
            body, self._lifted_strings = lift_long_strings(body)
        check_text_size(len(body))
        self._is_large = len(body) > _LARGE_TEXT_CHARS
        try:
            value = self._parse(body.decode(encoding, "surrogatepass"))
            if self._lifted_strings:
                raise ValueError("a string is followed by other text")
        except RecursionError:
            raise ApiError(400, too_deep) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise ApiError(400, "the body must be a JSON object")
        self._values -= sum(map(_count_token_ids, value.values()))
        self._max_values = MAX_VALUES
        self._check()
        if self._containers > MAX_NESTING and is_too_deep(value):
            raise ApiError(400, too_deep)
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise ApiError(400, "a string in the body holds a lone surrogate, which is not Unicode") from None
        return value

    def charge_string(self, text: str, param: str) -> None:
        """Counts a string field that will be parsed as JSON later.

        Invalid JSON is left for that later parse.
        """
        try:
            with contextlib.suppress(ValueError, RecursionError):
                self._parse(text)
        except ApiError as error:
            raise ApiError(400, f"with the JSON in `{param}`, {error}", param) from None

    def count_structure(self, text: str) -> None:
        """Counts the brackets, colons, commas and strings of a JSON text without parsing it."""
        quotes, backslash = 0, ""
        for start in range(0, len(text), _SLICE_CHARS):
            # Every remaining quote opens or closes a string. An escape sequence may span two slices.
            piece = (backslash + text[start : start + _SLICE_CHARS]).replace("\\\\", "").replace('\\"', "")
            backslash = "\\" if piece.endswith("\\") else ""
            parts = piece.split('"')
            outside = "".join(parts[quotes % 2 :: 2])
            self._strings += (len(parts) - quotes % 2) // 2
            quotes += len(parts) - 1
            self._containers += outside.count("[") + outside.count("{")
            self._keys += outside.count(":")
            self._values += outside.count(",")
            self._check()

    def _parse(self, text: str) -> Any:
        self.count_structure(text)
        # The standard library's parser accepts NaN, so schema validation can name the field that holds it. A
        # Python call for each integer is slower, but it lets the event loop's thread take the GIL.
        return json.loads(
            text, parse_float=self._parse_float, parse_int=self._parse_int if self._is_large else None
        )

    def _parse_float(self, text: str) -> float | str:
        if text in self._lifted_strings:
            return self._lifted_strings.pop(text)
        self._charge_floats(1 + len(text) // _CHARS_PER_FLOAT)
        return float(text)

    def _parse_int(self, text: str) -> int:
        if len(text) >= _CHARS_PER_FLOAT:
            self._charge_floats(len(text) // _CHARS_PER_FLOAT)
        value = int(text)
        return shared_token_id(value) if 0 <= value <= MAX_SHARED_TOKEN_ID else value

    def _charge_floats(self, count: int) -> None:
        self._floats += count
        if self._floats > MAX_FLOATS:
            raise _limit_error(
                MAX_FLOATS, f"floats (a longer number counts once per {_CHARS_PER_FLOAT} digits)"
            )

    def _check(self) -> None:
        values = "values apart from token ids" if self._max_values == MAX_VALUES else "values"
        for count, limit, what in (
            (self._containers, MAX_CONTAINERS, "arrays and objects"),
            (self._keys, MAX_KEYS, "keys"),
            (self._strings, MAX_STRINGS, "strings"),
            (self._values, self._max_values, values),
        ):
            if count > limit:
                raise _limit_error(limit, what)


def is_too_deep(root: dict[str, Any]) -> bool:
    """Returns whether the object is nested deeper than `MAX_NESTING`."""
    level: list[Any] = [root]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def _count_token_ids(field: object) -> int:
    """Counts the token ids in a top-level field: an array of integers, or an array of such arrays."""
    if type(field) is not list or not field:
        return 0
    rows = field if type(field[0]) is list else [field]
    return sum(len(row) for row in rows if type(row) is list and row and type(row[0]) is int)


def _limit_error(limit: int, what: str) -> ApiError:
    return ApiError(400, f"the body has more than the limit of {limit} {what}")


_SCHEMA_PARAMS = ("json_schema", "structural_tag")
_MAX_SHORT_CHARS = 15  # float64 keeps this many digits


def _number(text: str) -> float | Decimal:
    """Returns a float if its shortest decimal form has the text's exact value, and otherwise a `Decimal`."""
    rounded = float(text)
    if len(text) <= _MAX_SHORT_CHARS and "e" not in text.lower():
        return rounded
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise ValueError("a number's exponent has too many digits") from None
    return rounded if Decimal(repr(rounded)) == exact else exact


decode_exactly = msgspec.json.Decoder(float_hook=_number).decode
encode_exactly = msgspec.json.Encoder(decimal_format="number").encode


def restore_schema_numbers(fields: dict[str, Any], body: bytes) -> None:
    """Decodes the schemas in a parsed body again, without rounding. Numbers in other fields stay floats."""
    holders = (
        *_SCHEMA_PARAMS,
        "response_format",
        "tools",
        "sampling_params",
        "output_config",
        "output_format",
        "structured_outputs",
        "guided_json",
        "text",
    )
    if not (names := [name for name in holders if _may_hold_schema(name, fields.get(name))]):
        return
    try:
        encoding = json.detect_encoding(body)
        texts = msgspec.json.decode(
            body if encoding == "utf-8" else body.decode(encoding), type=dict[str, msgspec.Raw]
        )
    except (msgspec.DecodeError, UnicodeDecodeError):
        return  # the body holds NaN or Infinity, which the validation of that field will report
    for name in names:
        try:
            exact = decode_exactly(texts[name])
        except ValueError as error:
            raise ApiError(400, f"`{name}` is invalid: {error}", name) from None
        if name != "sampling_params":
            fields[name] = exact
            continue
        for params, exact_params in zip(_objects(fields[name]), _objects(exact), strict=True):
            params.update((key, exact_params[key]) for key in _SCHEMA_PARAMS if key in params)


def _may_hold_schema(name: str, value: object) -> bool:
    if name == "sampling_params":
        return any(isinstance(params.get(key), dict) for params in _objects(value) for key in _SCHEMA_PARAMS)
    if name == "text":  # on /generate it holds the prompts, and on the Responses API the output format
        return isinstance(value, dict)
    return isinstance(value, dict | list)


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def decode_as(kind: type[T], data: bytes | msgspec.Raw, problem: str, param: str | None = None) -> T:
    """Decodes small JSON into a type. Raises a 400 whose message is `problem` and the decoder's error."""
    try:
        return msgspec.json.decode(data, type=kind)
    except INVALID_JSON as error:
        raise ApiError(400, f"{problem}: {describe_json_error(error, len(data))}", param) from None


def describe_json_error(error: Exception, length: int) -> str:
    """Rewords msgspec's error for a text of this length, so that a syntax error says what and where it is."""
    message = str(error)
    if message == "Input data was truncated":
        return f"it is not valid JSON: it ends at position {length}, before its value is complete"
    return message.replace("JSON is malformed", "it is not valid JSON", 1)
