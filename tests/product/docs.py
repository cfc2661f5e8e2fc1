"""The manual's examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def write_examples(folder):
    """The files of the pages on users' methods."""
    for text in blocks("methods.md", "python") + blocks("outside.md", "python"):
        (folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
