"""Runs a guide's code as a reader would, in a folder of its own."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.doc_tables import ROOT, code

PAGES = sorted((ROOT / "docs" / "guides").glob("*.md"))


def picture_of(page: Path) -> Path:
    (name,) = re.findall(r"^!\[.*\]\((.+)\)$", page.read_text("utf-8"), re.MULTILINE)
    return page.with_name(name)


def run(
    page: Path, python: Sequence[str | Path], variables: Mapping[str, str] | None = None
) -> bytes:
    """Returns the picture that it draws."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path("examples", "caffe_digits")
        shutil.copytree(ROOT / model, folder / model)
        program = code(page.read_text("utf-8"))
        subprocess.run([*python, "-c", program], cwd=folder, env=variables, check=True)
        return Path(folder, picture_of(page).name).read_bytes()
