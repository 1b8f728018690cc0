"""Builds sample values of msgspec types, and compares values that two releases have encoded."""

import itertools

import msgspec
from msgspec import inspect


def sample_of(cls, variant):
    """Returns a valid value in which the numbers and strings all differ, so that swapped fields show.

    `variant` picks the member of each union and literal. With None, every optional field keeps its default.
    """
    numbers = itertools.count(1)

    def pick(options):
        return options[(variant or 0) % len(options)]

    def build(kind):
        number = next(numbers)
        match kind:
            case inspect.Metadata():
                return build(kind.type)
            case inspect.StructType() | inspect.NamedTupleType():
                fields = [field for field in kind.fields if field.required or variant is not None]
                return kind.cls(**{field.name: build(field.type) for field in fields})
            case inspect.UnionType():
                return build(pick([each for each in kind.types if not isinstance(each, inspect.NoneType)]))
            case inspect.LiteralType():
                return pick(kind.values)
            case inspect.BoolType():
                return pick((True, False))
            case inspect.IntType():
                return min((kind.ge or 0) + number, kind.le or 2**62)
            case inspect.FloatType():
                return number / 1024
            case inspect.StrType():
                return (
                    f"{number:064x}" if kind.pattern else f"text {number}"
                )  # only public keys have a pattern
            case inspect.BytesType():
                return number.to_bytes(kind.min_length or 8)
            case inspect.ListType():
                return [build(kind.item_type)]
            case inspect.VarTupleType():
                return (build(kind.item_type),)
            case inspect.FrozenSetType():
                return frozenset([build(kind.item_type)])
            case inspect.TupleType():
                return tuple(build(each) for each in kind.item_types)
            case inspect.DictType():
                return {build(kind.key_type): build(kind.value_type)}
        raise NotImplementedError(f"cannot build a sample of {kind}")

    return build(inspect.type_info(cls))


def by_field_name(value, raw_type=None):
    """Returns a value as JSON data that names every field, including defaults and those sent by position.

    Fields that the decoder left as raw MessagePack are decoded as `raw_type`.
    """
    if isinstance(value, msgspec.Raw):
        value = msgspec.msgpack.decode(value, type=raw_type)
    if isinstance(value, msgspec.Struct):
        value = {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: by_field_name(each, raw_type) for key, each in value.items()}
    if isinstance(value, list | tuple | frozenset):
        return [by_field_name(each, raw_type) for each in value]
    return value.hex() if isinstance(value, bytes) else value


def without_additions(current, recorded):
    """Removes the keys and trailing items that `recorded` lacks, as the older release's decoder does."""
    if isinstance(current, dict) and isinstance(recorded, dict):
        return {key: without_additions(current[key], recorded[key]) for key in recorded if key in current}
    if isinstance(current, list) and isinstance(recorded, list):
        return [without_additions(*pair) for pair in zip(current, recorded, strict=False)]
    return current
