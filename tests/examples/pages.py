"""The programs in the README and the docs."""

import re

import pytest

from tests import harness, optional


def programs():
    """Each page's Python blocks as one program, by the page's name."""
    found = {}
    for page in (harness.ROOT / "README.md", *sorted(harness.ROOT.glob("docs/*.md"))):
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            found[page.stem] = "\n".join(blocks)
    return found


def run(program):
    """Runs it in a process of its own, since it may register ops and kernels."""
    if "nnx" in program and not optional.HAS_NNX:
        pytest.skip("Flax's NNX cannot be imported")
    harness.python(program, cwd=harness.ROOT)
