"""Protobuf's text format, read into a plain tree without a schema, and written back."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torchops.caffe import _names
from torchops.caffe._errors import MAX_NESTING, MAX_TEXT_BYTES, MAX_TOKEN_BYTES, CaffeError

# The matcher takes memory for each repeat of a group, so they stop where a token is too long.
_TOKEN = re.compile(
    rf"""(?P<blank>[^\S\r\n]+|\ufeff|\#[^\r\n]*)
       | (?P<newline>\r\n?|\n) [^\S\r\n]*
       | (?P<string>"[^"\\\r\n]*(?:\\[^\r\n][^"\\\r\n]*){{0,{MAX_TOKEN_BYTES}}}"
                   |'[^'\\\r\n]*(?:\\[^\r\n][^'\\\r\n]*){{0,{MAX_TOKEN_BYTES}}}')
       | (?P<word>(?:[\w.+-]+|\$\{{\w+\}}|\$\w+(?:\$(?![\w{{]))?){{1,{MAX_TOKEN_BYTES}}})
       | (?P<mark>[{{}}<>\[\]:;,])
       | (?P<unclosed>["'][^\r\n]*)
       | (?P<stray>.)""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# ${NAME}, or FlowNet's $NAME and $NAME$.
_PLACEHOLDER = re.compile(r"\$(\{)?(\w+)(?(1)\}|(?:\$(?![\w{]))?)")
_ESCAPE = re.compile(
    rb"""\\( [0-7]{1,3} | [xX][0-9a-fA-F]{1,2}
           | (?:u[dD][89abAB][0-9a-fA-F]{2}\\)? u[0-9a-fA-F]{4} | . )""",
    re.DOTALL | re.VERBOSE,
)
_NOT_UTF8 = "[\udc80-\udcff]"
_ESCAPED = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))
_NEEDS_ESCAPE = re.compile(rf'[\x00-\x1f"\\]|{_NOT_UTF8}')
_CLOSERS = {"{": "}", "<": ">"}
_TOO_LONG = f"longer than the limit of {MAX_TOKEN_BYTES >> 10} KiB"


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


class FileText(str):
    """A text that knows its file, for errors and for the files that it names."""

    path: str


def read_text(path: str) -> FileText:
    with open(path, "rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise CaffeError(f"{path}: a prototxt is limited to {MAX_TEXT_BYTES >> 20} MiB")
    text = FileText(_names.decode(content))
    text.path = path
    return text


def parse(text: str, source: str, variables: Mapping[str, object] | None = None) -> Message:
    """`source` names the text in errors, and `variables` fills its `${NAME}` placeholders."""
    if len(text) > MAX_TEXT_BYTES:
        raise CaffeError(f"{source}: a prototxt is limited to {MAX_TEXT_BYTES >> 20} MiB")
    if "\0" in text:
        got = "got NUL bytes, as in UTF-16, UTF-32 or binary data"
        raise CaffeError(f"{source}: expected a prototxt's text, {got}; save the text as UTF-8")
    return _Parser(_tokens(text, source, variables or {})).message("end", None, 0)


def _tokens(text: str, source: str, variables: Mapping[str, object]) -> Iterator[_Token]:
    def fill(token: str) -> str:
        return _PLACEHOLDER.sub(lambda found: str(variables.get(found[2], found[0])), token)

    line, line_start = 1, 0
    unfilled: dict[str, Place] = {}
    for match in _TOKEN.finditer(text):
        kind, token = match.lastgroup, match[0]
        if kind == "blank":
            continue
        if kind == "newline":
            line, line_start = line + 1, match.end("newline")
            continue
        place = Place(source, line, match.start() - line_start + 1)
        if kind == "mark":
            yield _Token(token, token, place)
        elif kind == "string":
            # To Caffe a placeholder in quotes is ordinary text, so it may stay unfilled.
            yield _Token("string", fill(_unescape(token[1:-1], place)), place)
        elif kind == "word":
            if len(token) > MAX_TOKEN_BYTES:
                raise place.error(f"a word is {_TOO_LONG}")
            for found in _PLACEHOLDER.finditer(token):
                if found[2] not in variables:
                    unfilled.setdefault(found[0], place)
            yield _Token("word", fill(token), place)
        elif kind == "unclosed":
            cause = f"{_TOO_LONG}, or " * (len(token) > MAX_TOKEN_BYTES)
            raise place.error(f"the string is {cause}not closed on its line{_advice(token)}")
        else:
            raise place.error(f"unexpected character {token!r}{_advice(token)}")
    if unfilled:
        names = ", ".join(unfilled)
        raise next(iter(unfilled.values())).error(f"no value for {names}; pass it in variables")
    yield _Token("end", "", Place(source, line, len(text) - line_start + 1))


def _advice(token: str) -> str:
    """In a code page, a byte of a letter may be a backslash, and a no-break space is no blank."""
    return "; the text is not UTF-8, so save it as that" * bool(re.search(_NOT_UTF8, token))


def _bytes_of(text: str, place: Place) -> bytes:
    try:
        return _names.encode(text)
    except UnicodeEncodeError as error:
        raise place.error(f"the string has the lone surrogate {text[error.start]!r}") from None


def _unescape(body: str, place: Place) -> str:
    def replace(match: re.Match[bytes]) -> bytes:
        code = match[1]
        if code[0] in _ESCAPED:
            return bytes([_ESCAPED[code[0]]])
        if code[0] in b"01234567":
            return bytes([int(code, 8) & 0xFF])
        if len(code) == 1:
            cause = "the string has an unknown escape; write a backslash as \\\\"
            raise place.error(cause + _advice(body))
        if code[:1] != b"u":
            return bytes([int(code[1:], 16)])
        # As in protobuf, a pair of surrogates is one character, and a lone one is three bytes.
        units = bytes.fromhex(code[1:].replace(b"\\u", b"").decode())
        return units.decode("utf-16-be", "surrogatepass").encode(errors="surrogatepass")

    return _names.decode(_ESCAPE.sub(replace, _bytes_of(body, place))) if "\\" in body else body


class _Parser:
    def __init__(self, tokens: Iterator[_Token]) -> None:
        self.tokens, self.next = tokens, next(tokens)

    def take(self) -> _Token:
        token, self.next = self.next, next(self.tokens, self.next)
        return token

    def skip(self, *kinds: str) -> bool:
        if found := self.next.kind in kinds:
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
            return Field(name.text, Scalar(self.string(), True), name.place)
        sign = self.take().text if self.next[:2] == ("word", "-") else ""
        if self.next.kind != "word":
            raise self.expected(f"a value for {name.text}")
        return Field(name.text, Scalar(sign + self.take().text, False), name.place)

    def string(self) -> str:
        """Strings side by side are one, and may part in the middle of a character."""
        place, content = self.next.place, bytearray()
        while self.next.kind == "string":
            content += _bytes_of(self.take().text, place)
            if len(content) > MAX_TOKEN_BYTES:
                raise place.error(f"the string is {_TOO_LONG}")
        return _names.decode(content)


def _octal(found: re.Match[str]) -> str:
    return f"\\{_names.encode(found[0])[0]:03o}"


def unparse(message: Message) -> str:
    """One line of text that `parse` reads back as the same tree."""
    pieces = []
    for name, value, _ in message:
        if not isinstance(value, Scalar):
            pieces.append(f"{name} {{ {unparse(value)} }}")
        elif value.quoted or not re.fullmatch(r"[\w.+-]+", value.text):
            pieces.append(f'{name}: "{_NEEDS_ESCAPE.sub(_octal, value.text)}"')
        else:
            pieces.append(f"{name}: {value.text}")
    return " ".join(pieces)
