"""The examples in the README and the docs."""

import re
import shlex

from tests.clusters import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language, pages=PAGES):
    return [
        text
        for page in pages
        for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


def commands():
    lines = (shlex.split(line, comments=True) for text in blocks("sh") for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == ["passport"] and words[1] != "--version"]
