"""Data that may not be copied into the repository."""

import os
from pathlib import Path

import pytest


def external_folder(name):
    root = os.environ.get("TORCHOPS_TEST_DATA")
    if not root or not Path(root, name).is_dir():
        pytest.skip(f"set TORCHOPS_TEST_DATA to a folder that holds {name}/")
    return Path(root, name)
