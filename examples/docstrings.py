"""Real text that needs no download: the docstrings of Python's library, each labelled with its package."""

import ast
import random
import sysconfig
from pathlib import Path

PACKAGES = ["asyncio", "email", "logging", "unittest"]
FEWEST_WORDS, HELD_OUT = 8, 200
Row = tuple[str, int]


def load() -> tuple[list[Row], list[Row]]:
    """Rows to train on, and rows to test on."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
                    words = (ast.get_docstring(node) or "").split()
                    if len(words) >= FEWEST_WORDS:
                        labels[" ".join(words)] = label
    rows = list(labels.items())
    random.Random(0).shuffle(rows)
    return rows[HELD_OUT:], rows[:HELD_OUT]
