"""Reads the examples, commands and links of a Markdown page."""

import re
import shlex
import subprocess
from pathlib import Path

from tests.support.needs import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"`([^`]+)`")
# A `toolway` command in a shell statement, up to a comment, a redirection or the next command.
COMMAND = re.compile(
    r"""(?:^|[(;&|] ?)(?:\w+=\S* |uv run (?:--\S+ )*)*toolway ((?:'[^']*'|"[^"]*"|[^#<>;&|)'"])*)"""
)


def blocks(text):
    """Each fenced block's language and text."""
    return FENCE.findall(text)


def saved_files(text):
    """The name and text of each file that a page tells its reader to save."""
    return dict(re.findall(r"Save this as `(.+?)`:\n\n```\w*\n((?s:.*?))^```$", text, re.MULTILINE))


def spans(text):
    """The pieces of code in running text and tables."""
    return [" ".join(span.split()) for span in CODE.findall(FENCE.sub("", text))]


def statements(script):
    """Bash itself says where each ends, and so refuses a script whose syntax is wrong."""
    found, open_one = [], ""
    for line in script.replace("\\\n", " ").splitlines():
        open_one += line + "\n"
        if subprocess.run(["bash", "-n", "-c", open_one], capture_output=True).returncode == 0:
            found.append(open_one.strip())
            open_one = ""
    assert not open_one, f"this is not valid shell: {open_one}"
    return found


def commands(statement):
    """The words after each `toolway`."""
    return [shlex.split(words) for words in COMMAND.findall(statement)]


def anchors(text):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path):
    broken = []
    for link in re.findall(r"\]\(([^\s)]+)", CODE.sub("", FENCE.sub("", page.read_text()))):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(link)
    return broken
