"""Every page's examples, in order, in an empty folder.

A `python` block that starts with `# name.py` is saved as that file. The page's other `python`
blocks are one script. Each `$ prefect-builders` or `$ python` line of a `console` block must print
what the page shows, apart from times, and succeed unless it ends in `# exits with 1`.
"""

import re
import shlex
import sys

import pytest

from tests.support.command import command
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:prefect-builders|python) .*)\n((?:[^$].*\n)*)", re.MULTILINE)


def without_times(text):
    return re.sub(r"[\d.]+ s\b", "", text).strip()


@pytest.mark.usefixtures("prefect")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    script = []
    for language, text in BLOCK.findall(page.read_text()):
        if language == "console":
            for line, shown in COMMAND.findall(text):
                program, *arguments = shlex.split(line, comments=True)
                python = {"program": sys.executable} if program == "python" else {}
                done = command(*arguments, cwd=tmp_path, **python)
                assert done.returncode == line.endswith("# exits with 1"), done.stderr
                assert not shown.strip() or without_times(done.stdout) == without_times(shown)
        elif file := re.match(r"# (\S+\.py)\n", text):
            (tmp_path / file[1]).write_text(text)
        else:
            script.append(text)
    (tmp_path / "page.py").write_text("\n".join(script))
    done = command("page.py", cwd=tmp_path, program=sys.executable)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
