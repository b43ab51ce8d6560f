"""`make` refuses a Python for which the dependencies have no wheels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("disguise", "is_refused"),
    [
        ("pass", False),
        ("sys.version_info = (3, 10, 9)", True),
        ("sys.version_info = (3, 15, 0)", True),
        ("sys.maxsize = 2**31 - 1", True),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", True),
    ],
)
def test_make_takes_only_a_python_that_has_wheels(tmp_path, disguise, is_refused):
    (tmp_path / "sitecustomize.py").write_text(f"import sys, sysconfig\n{disguise}\n")
    (tmp_path / "venv.py").write_text("print('made')\n")
    made = subprocess.run(
        [
            "make",
            "--silent",
            "--file",
            Path(__file__).parents[2] / "Makefile",
            ".venv/bin/pip",
            f"PYTHON={sys.executable}",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert ("from 3.11 to 3.14" in made.stderr, "made" not in made.stdout) == (is_refused, is_refused)
