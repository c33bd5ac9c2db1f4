"""Things that a test may need and a machine may lack."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def missing(reason):
    """Skip, except in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def shared(path):
    """A file or folder of the data that is kept beside the checkout."""
    found = ROOT.parent / "shared" / path
    return found if found.exists() else pytest.skip(f"../shared/{path} is absent")
