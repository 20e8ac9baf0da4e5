"""Protobuf's text format, read into a plain tree without a schema, and written back."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torchops.caffe._errors import MAX_NESTING, MAX_TEXT_BYTES, CaffeError

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
      | (?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')
      | (?P<word>(?:[\w.+-]+|\$\{\w+\})+)
      | (?P<mark>[{}<>\[\]:;,])
      | (?P<stray>.)""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|[xX][0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))
_CLOSERS = {"{": "}", "<": ">"}


class Place(NamedTuple):
    source: str
    line: int
    column: int

    def error(self, cause: str) -> CaffeError:
        return CaffeError(f"{self.source}, line {self.line}, column {self.column}: {cause}")


class Scalar(NamedTuple):
    text: str
    quoted: bool


class Field(NamedTuple):
    """`name: value` or `name { ... }`. A repeated field is several of these."""

    name: str
    value: "Scalar | list[Field]"
    place: Place


Message = list[Field]


class _Token(NamedTuple):
    kind: str  # "string", "word", "end", or the mark itself
    text: str
    place: Place


def read_text(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise CaffeError(f"{path}: a prototxt is limited to {MAX_TEXT_BYTES >> 20} MiB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Caffe never decodes its text, so comments come in every code page.
    return content.decode("utf-16" if wide else "utf-8", errors="replace")


def parse(text: str, source: str, variables: Mapping[str, object] | None = None) -> Message:
    """`source` names the text in errors, and `variables` fills its `${NAME}` placeholders."""
    if len(text) > MAX_TEXT_BYTES:
        raise CaffeError(f"{source}: a prototxt is limited to {MAX_TEXT_BYTES >> 20} MiB")
    if "\0" in text:
        raise CaffeError(f"{source}: expected the text of a prototxt, got binary data")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _Parser(_tokens(text, source, variables or {})).message("end", None, 0)


def _tokens(text: str, source: str, variables: Mapping[str, object]) -> Iterator[_Token]:
    def fill(token: str) -> str:
        return _PLACEHOLDER.sub(lambda found: str(variables.get(found[1], found[0])), token)

    line, line_start = 1, 0
    unfilled: dict[str, Place] = {}
    for match in _TOKEN.finditer(text):
        kind, token = match.lastgroup, match[0]
        if kind == "blank":
            if "\n" in token:
                line += token.count("\n")
                line_start = match.start() + token.rindex("\n") + 1
            continue
        place = Place(source, line, match.start() - line_start + 1)
        if kind == "mark":
            yield _Token(token, token, place)
        elif kind == "string":
            # To Caffe a placeholder in quotes is ordinary text, so it may stay unfilled.
            yield _Token("string", fill(_unescape(token[1:-1], place)), place)
        elif kind == "word":
            if "$" in token:
                for name in _PLACEHOLDER.findall(token):
                    if name not in variables:
                        unfilled.setdefault(name, place)
                token = fill(token)
            yield _Token("word", token, place)
        elif token in "\"'":
            raise place.error("the string is not closed on its line")
        else:
            raise place.error(f"unexpected character {token!r}")
    if unfilled:
        names = ", ".join(f"${{{name}}}" for name in unfilled)
        raise next(iter(unfilled.values())).error(f"no value for {names}; pass it in variables")
    yield _Token("end", "", Place(source, line, len(text) - line_start + 1))


def _unescape(body: str, place: Place) -> str:
    def replace(match: re.Match[bytes]) -> bytes:
        code = match[1]
        if code[0] in _ESCAPED:
            return bytes([_ESCAPED[code[0]]])
        if code[0] in b"01234567":
            return bytes([int(code, 8) & 0xFF])
        if len(code) == 1:
            raise place.error("the string has an unknown escape; write a backslash as \\\\")
        number = int(code[1:], 16)
        return chr(number).encode(errors="replace") if code[:1] == b"u" else bytes([number])

    return _ESCAPE.sub(replace, body.encode(errors="replace")).decode(errors="replace")


class _Parser:
    def __init__(self, tokens: Iterator[_Token]) -> None:
        self.tokens = tokens
        self.next = next(tokens)

    def take(self) -> _Token:
        token = self.next
        self.next = next(self.tokens, token)
        return token

    def skip(self, *kinds: str) -> bool:
        found = self.next.kind in kinds
        if found:
            self.take()
        return found

    def expected(self, what: str) -> CaffeError:
        got = "the end of the text" if self.next.kind == "end" else repr(self.next.text[:40])
        return self.next.place.error(f"expected {what}, got {got}")

    def message(self, closer: str, owner: _Token | None, depth: int) -> Message:
        fields: Message = []
        while not self.skip(closer):
            if self.next.kind == "end" and owner is not None:
                raise owner.place.error(f"the text ends before {owner.text} is closed")
            if self.next.kind != "word" or not _NAME.fullmatch(self.next.text):
                raise self.expected("a field's name")
            name = self.take()
            colon = self.skip(":")
            if self.skip("["):
                first = len(fields)
                while not self.skip("]"):
                    if len(fields) > first and not self.skip(","):
                        raise self.expected(f"',' or ']' in {name.text}")
                    fields.append(self.field(name, colon, depth))
            else:
                fields.append(self.field(name, colon, depth))
            self.skip(",", ";")
        return fields

    def field(self, name: _Token, colon: bool, depth: int) -> Field:
        if self.next.kind in _CLOSERS:
            if depth == MAX_NESTING:
                raise name.place.error(f"blocks nest deeper than the limit of {MAX_NESTING}")
            closer = _CLOSERS[self.take().kind]
            return Field(name.text, self.message(closer, name, depth + 1), name.place)
        if not colon:
            raise self.expected(f"':' or '{{' after {name.text}")
        if self.next.kind == "string":
            pieces = []
            while self.next.kind == "string":
                pieces.append(self.take().text)
            return Field(name.text, Scalar("".join(pieces), True), name.place)
        sign = self.take().text if self.next[:2] == ("word", "-") else ""
        if self.next.kind != "word":
            raise self.expected(f"a value for {name.text}")
        return Field(name.text, Scalar(sign + self.take().text, False), name.place)


def unparse(message: Message) -> str:
    """One line of text that `parse` reads back as the same tree."""
    pieces = []
    for name, value, _ in message:
        if not isinstance(value, Scalar):
            pieces.append(f"{name} {{ {unparse(value)} }}")
        elif value.quoted or not re.fullmatch(r"[\w.+-]+", value.text):
            escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", value.text)
            pieces.append(f'{name}: "{escaped}"')
        else:
            pieces.append(f"{name}: {value.text}")
    return " ".join(pieces)
