"""The Python blocks of the README and the docs."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def examples(page):
    """The blocks that import something. The others are signatures and fragments."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    return [textwrap.dedent(each) for each in blocks if re.search(r"\bimport \w", each)]


def run_example(page, containing, **given):
    """Run the page's one example that has this text, and return its variables."""
    (example,) = (each for each in examples(page) if containing in each)
    exec(compile(example, f"<{page}>", "exec"), given)
    return given
