"""Fuzzes the two parsers of `torchops.caffe` with atheris. Any error but CaffeError is a fault.

    python tools/fuzz_caffe.py [--seconds 30] [text] [binary]

Each target runs in a process of its own, bounded in time and memory. The input that broke one is
left in `out/fuzz/`, and `--replay FILE` runs it again.
"""

import argparse
import contextlib
import importlib
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "caffe" / "fixtures"
FINDINGS = ROOT / "out" / "fuzz"
MEMORY_MIB = 2048
SECONDS_AN_INPUT = 20
MAX_INPUT_BYTES = 4096


def fuzz_text(data: bytes) -> None:
    """As far as the shapes of all blobs, which is where a net is accepted."""
    from torchops.caffe import _names, _text
    from torchops.caffe._assembly import assemble
    from torchops.caffe._description import describe

    text = _names.decode(data)
    # Only InfogainLoss names a file to read, and no made-up path may be opened.
    if b"source" in data:
        return
    message = _text.parse(text, "fuzz")
    written = _text.unparse(message)
    if _text.unparse(_text.parse(written, "fuzz")) != written:
        raise AssertionError("the tree changed when it was written and read again")
    assemble(describe(message, "fuzz", "train", (), None, {}), None, {})


def fuzz_binary(data: bytes) -> None:
    from torchops.caffe._binary import Reader

    reader = Reader(io.BytesIO(data), "fuzz")
    for _, blobs in reader.layers():
        for blob in blobs:
            tensor = torch.empty(blob.shape)
            if 4 * tensor.numel() > len(data):
                raise AssertionError("a blob has more values than the file could hold")
            reader.read_into(blob, tensor)


TARGETS: dict[str, Callable[[bytes], None]] = {"text": fuzz_text, "binary": fuzz_binary}


def seeds(target: str) -> Iterator[bytes]:
    numpy: Any = importlib.import_module("numpy")
    for path in sorted(FIXTURES.glob("*/*.npz")):
        with numpy.load(path) as case:
            if target == "binary":
                if "caffemodel" in case:
                    yield case["caffemodel"].tobytes()
                continue
            shapes = [list(case[key].shape) for key in case if key[:-1] == "bottom_"]
            lines = [
                f'input: "b{i}" input_shape {{ dim: {dims} }}' for i, dims in enumerate(shapes)
            ]
            yield "\n".join([*lines, str(case["prototxt"])]).encode()


def run_one(target: str, data: bytes) -> None:
    from torchops.caffe import CaffeError

    with contextlib.suppress(CaffeError):
        TARGETS[target](data)


def work(target: str, seconds: int, corpus: str) -> None:
    """Never returns: libFuzzer ends the process."""
    atheris: Any = importlib.import_module("atheris")
    importlib.import_module("torchops")
    with atheris.instrument_imports():
        importlib.import_module("torchops.caffe")
    for index, seed in enumerate(seeds(target)):
        Path(corpus, f"seed{index}").write_bytes(seed)
    FINDINGS.mkdir(parents=True, exist_ok=True)
    limits = {
        "max_total_time": seconds,
        "timeout": SECONDS_AN_INPUT,
        "rss_limit_mb": MEMORY_MIB,
        "max_len": MAX_INPUT_BYTES,
        "artifact_prefix": FINDINGS / f"{target}-",
    }
    flags = [f"-{name}={value}" for name, value in limits.items()]
    atheris.Setup([sys.argv[0], *flags, corpus], lambda data: run_one(target, data))
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="text or binary; both if left out")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--replay", type=Path, help="a file from out/fuzz/")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.seconds < 1 or not set(arguments.targets) <= set(TARGETS):
        parser.error("--seconds must be at least 1, and a target is text or binary")
    sys.path.insert(0, str(ROOT))
    if arguments.replay:
        run_one(arguments.replay.name.partition("-")[0], arguments.replay.read_bytes())
        return 0
    if arguments.corpus:
        work(arguments.targets[0], arguments.seconds, arguments.corpus)
    failed = False
    for target in arguments.targets or TARGETS:
        with tempfile.TemporaryDirectory() as corpus:
            options = ["--seconds", str(arguments.seconds), "--corpus", corpus]
            command = [sys.executable, __file__, target, *options]
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = result.stdout.decode(errors="replace").splitlines()
        print(f"{target}:", *lines[-40 if result.returncode else -2 :], sep="\n  ")
        failed |= result.returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
