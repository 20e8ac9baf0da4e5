"""Protobuf's wire format, written plainly and apart from the package's own writer."""

import struct


def varint(value):
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, content):
    if isinstance(content, int):
        return varint(number << 3) + varint(content)
    return varint(number << 3 | 2) + varint(len(content)) + content


def values(numbers, packed=True, double=False):
    number, code, kind = (8, "<d", 1) if double else (5, "<f", 5)
    items = [struct.pack(code, value) for value in numbers]
    if packed:
        return field(number, b"".join(items))
    return b"".join(varint(number << 3 | kind) + item for item in items)


def dims(shape, style="packed"):
    if style == "legacy":
        padded = [1] * (4 - len(shape)) + list(shape)
        return b"".join(field(number, size) for number, size in enumerate(padded, 1))
    if style == "packed":
        return field(7, field(1, b"".join(map(varint, shape))))
    return field(7, b"".join(field(1, size) for size in shape))


def blob(tensor):
    return dims(tensor.shape) + values(tensor.flatten().tolist())


def stored_layer(name, blobs, version=2):
    outer, name_number, blobs_number = {2: (100, 1, 7), 1: (2, 4, 6), 0: (1, 1, 50)}[version]
    name = name if isinstance(name, bytes) else name.encode()
    body = field(name_number, name) + b"".join(field(blobs_number, b) for b in blobs)
    return field(2, field(outer, body)) if version == 0 else field(outer, body)
