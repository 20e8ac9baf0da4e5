"""Tables of a block's fields, types and defaults, and reading a block by its table."""

import array
import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torchops.caffe._errors import MAX_AXES
from torchops.caffe._text import Field, Message, Scalar

_MAX_INT = (1 << 31) - 1
_INTEGER = re.compile(r"([+-]?)(?:0[xX]([0-9a-fA-F]{1,20})|(0[0-7]{0,24})|([1-9][0-9]{0,24}))")
_REAL = re.compile(
    r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)f?|([+-]?(?:inf|infinity|nan))",
    re.IGNORECASE | re.ASCII,
)
_FLAGS = dict.fromkeys(("true", "True", "t", "1"), True)
_FLAGS |= dict.fromkeys(("false", "False", "f", "0"), False)


class Rule(NamedTuple):
    """How one field is read. Left out of the text, it is `default`."""

    convert: Callable[[Field], Any]
    default: Any = None
    repeats: bool = False


Table = Mapping[str, Rule]
# A block's fields, as attributes.
Options = SimpleNamespace


def read(
    message: Message, table: Table, block_name: str, needed: Iterable[str] | None = None
) -> Options:
    """Only the fields in `needed` get their defaults; all do without it."""
    values: dict[str, Any] = {}
    for field in message:
        if (rule := table.get(field.name)) is None:
            hint = suggestion(field.name, table)
            raise field.place.error(f"unknown field {field.name!r} in {block_name}{hint}")
        if rule.repeats:
            values.setdefault(field.name, []).append(rule.convert(field))
        elif field.name in values:
            raise field.place.error(f"{field.name} is given twice in {block_name}")
        else:
            values[field.name] = rule.convert(field)
    for name in table if needed is None else needed:
        values.setdefault(name, [] if table[name].repeats else table[name].default)
    return Options(**values)


def suggestion(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name[:80].lower(), by_lower_case, 1, likeness)
    return f"; did you mean {by_lower_case[close[0]]!r}?" if close else ""


def _word(field: Field, quoted: bool = False) -> Any:
    """The value if it is a bare word, or else a string. Otherwise it is what matches neither."""
    fits = isinstance(field.value, Scalar) and field.value.quoted == quoted
    return field.value[0] if fits else None if quoted else ""


def _wrong(field: Field, expected: str) -> Exception:
    got = "a block"
    if isinstance(field.value, Scalar):
        got = f"{'the string ' if field.value.quoted else ''}{field.value.text[:40]!r}"
    return field.place.error(f"{field.name} must be {expected}, got {got}")


def _as_integer(word: str) -> int | None:
    if not (match := _INTEGER.fullmatch(word)):
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)


def _as_real(word: str) -> float | None:
    if not (match := _REAL.fullmatch(word)):
        return None
    value = float(match[1] or match[2])
    # Caffe's fields are float32, and torch refuses a scalar that overflows its tensor's type.
    return array.array("f", [value])[0] if abs(value) > 3.4e38 else value


def integer(
    default: int | None = None, *, least: int = -_MAX_INT - 1, most: int = _MAX_INT
) -> Rule:
    def convert(field: Field) -> int:
        if (value := _as_integer(_word(field))) is None:
            raise _wrong(field, "an integer")
        if not least <= value <= most:
            raise _wrong(field, f"at least {least}" if value < least else f"at most {most}")
        return value

    return Rule(convert, default)


def count(default: int | None = None) -> Rule:
    return integer(default, least=0)


def positive(default: int | None = None, most: int = _MAX_INT) -> Rule:
    return integer(default, least=1, most=most)


def _rule(parse: Callable[[Field], Any], expected: str, default: Any) -> Rule:
    """`parse` gives None for what is not the `expected` kind of value."""

    def convert(field: Field) -> Any:
        if (value := parse(field)) is None:
            raise _wrong(field, expected)
        return value

    return Rule(convert, default)


def real(default: float | None = None) -> Rule:
    return _rule(lambda field: _as_real(_word(field)), "a number", default)


def flag(default: bool | None = None) -> Rule:
    return _rule(lambda field: _FLAGS.get(_word(field)), "true or false", default)


def string(default: str | None = None) -> Rule:
    return _rule(lambda field: _word(field, quoted=True), "a string in quotes", default)


def enum(names: str, default: str | None = None, *, first: int = 0) -> Rule:
    """`names` are in the order of their numbers, which start at `first` and may stand for them."""
    known = {key: name for n, name in enumerate(names.split(), first) for key in (name, str(n))}
    return _rule(lambda field: known.get(_word(field)), " or ".join(names.split()), default)


def fields_of(field: Field) -> Message:
    if isinstance(field.value, Scalar):
        raise _wrong(field, "a block in braces")
    return field.value


def table(*tables: Table, **fields: Rule | float | str) -> Table:
    """A block's fields. A plain value stands for a field of its type, with that default."""
    kinds: dict[type, Any] = {bool: flag, int: integer, float: real, str: string}
    rules = {name: f if isinstance(f, Rule) else kinds[type(f)](f) for name, f in fields.items()}
    # Any block may choose an engine, which changes no result.
    return {k: rule for part in (ignored("engine"), *tables, rules) for k, rule in part.items()}


def block(table: Table) -> Rule:
    """Left out, a block has its fields' defaults."""
    return Rule(lambda field: read(fields_of(field), table, field.name), read([], table, ""))


def repeated(rule: Rule) -> Rule:
    return rule._replace(repeats=True)


def each(names: str, rule: Rule) -> Table:
    return dict.fromkeys(names.split(), rule)


def ignored(names: str) -> Table:
    return each(names, Rule(lambda field: None, repeats=True))


def shape(least: int = 0) -> Rule:
    dims = block({"dim": repeated(integer(least=least, most=(1 << 63) - 1))})

    def convert(field: Field) -> tuple[int, ...]:
        sizes = tuple(dims.convert(field).dim)
        if (axes := len(sizes)) > MAX_AXES:
            raise field.place.error(f"{field.name} has {axes} axes, over the limit of {MAX_AXES}")
        return sizes

    return Rule(convert)


def as_mapping(message: Message) -> dict[str, Any]:
    """A block without a table, as plain values. A field that occurs again becomes a list."""
    groups: dict[str, list[Any]] = {}
    for field in message:
        groups.setdefault(field.name, []).append(_plain(field.value))
    return {name: values if len(values) > 1 else values[0] for name, values in groups.items()}


def _plain(value: Scalar | Message) -> Any:
    if not isinstance(value, Scalar):
        return as_mapping(value)
    if value.quoted:
        return value.text
    guesses = _as_integer(value.text), _as_real(value.text), _FLAGS.get(value.text), value.text
    return next(guess for guess in guesses if guess is not None)
