"""Caffe's names, which are bytes in no stated encoding, as strings and as modules' keys."""

import keyword
import unicodedata
from collections.abc import Collection, Container

from torch import nn

_ATTRIBUTES = frozenset(dir(nn.ModuleDict()))


def decode(content: bytes | bytearray) -> str:
    """Without loss: a byte that is not UTF-8 becomes a lone surrogate, as in a file's name."""
    return content.decode(errors="surrogateescape")


def encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def legible(name: str) -> str:
    """With U+FFFD for what is not UTF-8. Names that differ may come out equal."""
    return encode(name).decode(errors="replace")


class UniqueNames:
    """A name that is taken gets `_2`, then `_3`, and so on."""

    def __init__(self, reserved: Container[str] = _ATTRIBUTES) -> None:
        self.reserved = reserved
        self.counts: dict[str, int] = {}

    def unique(self, stem: str) -> str:
        name = stem
        while name in self.reserved or name in self.counts:
            self.counts[stem] = self.counts.get(stem, 1) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.counts[name] = 1
        return name


def respellings(keys: Collection[str]) -> dict[str, str]:
    """New keys for those that Python's source, as `torch.export` writes it, cannot spell.

    A keyword is no attribute there, and an identifier is read in its NFKC form, which may be
    another layer's key. No new key is among `keys`, so a state_dict may use either.
    """
    names, found = UniqueNames(_ATTRIBUTES.union(keys)), {}
    for key in filter(str.isidentifier, keys):
        as_read = unicodedata.normalize("NFKC", key)
        if as_read != key or keyword.iskeyword(key):
            found[key] = names.unique(f"{as_read}_2" if keyword.iskeyword(as_read) else as_read)
    return found
