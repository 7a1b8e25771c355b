"""Checks that the manual's links lead to files and headings. Run it in the repository's root."""

import re
import sys
from pathlib import Path

FENCED = re.compile(r"^```.*?^```", re.M | re.S)
CODE = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#+ (.*)", re.M)
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them, but for the number that it gives a repeated heading."""
    headings = HEADING.findall(prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def findings(page):
    for name, anchor in LINK.findall(CODE.sub("", prose(page))):
        target = page.parent / name if name else page
        if not target.exists():
            yield f"{page}: there is no {name}"
        elif anchor and anchor not in anchors(target):
            yield f"{page}: {target.name} has no heading #{anchor}"


def main():
    pages = sorted([*Path().glob("*.md"), *Path("docs").glob("*.md")])
    return "\n".join(finding for page in pages for finding in findings(page)) or 0


if __name__ == "__main__":
    sys.exit(main())
