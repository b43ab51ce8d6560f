"""Earlier releases, installed from the repository's history."""

import subprocess
import sys
from pathlib import Path

FIRST, LAST = "1728c57", "d632d3e"
ROOT = Path(__file__).parents[2]


def install(commit, directory):
    """The command that runs Python with that release first on its path; None where the history is missing."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        return None
    source, target = directory / "source", directory / "installed"
    source.mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, source]
    subprocess.run(pip, check=True, capture_output=True)
    return ["env", f"PYTHONPATH={target}", sys.executable, "-P"]
