"""The emulator's library, with a mistake planted in a copy of the real kernels."""

import shutil

from tools import emulate
from tools.native_build import SOURCES, Ninja


def build_mutant(folder, kernel, edited, old, new):
    """Rebuilds `kernel` with the first `old` in `edited` replaced."""
    sources = shutil.copytree(SOURCES, folder / "csrc")
    text = (sources / edited).read_text()
    assert old in text, f"{edited} has changed: plant another mistake"
    (sources / edited).write_text(text.replace(old, new, 1))

    ninja = Ninja(emulate.FOLDER)
    objects = emulate.compile_sources(ninja)
    name = f"mutants/{folder.name}"
    objects[kernel] = emulate.compile_source(ninja, sources / kernel, f"{name}/kernel", sources)
    library = emulate.link_library(ninja, f"{name}/emulated.so", objects.values())
    ninja.run()
    return library
