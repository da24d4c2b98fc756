"""The example from a folder of Markdown to pgvector, with the real model and a real server."""

import json
import sys

from tests.support.command import command
from tests.support.servers import ROOT

EXAMPLE = ROOT / "examples" / "markdown_search.py"
PETS = """# Pets

Dogs need a long walk every day.

```python
feed()

sleep()
```

Cats groom themselves, and sleep for most of the afternoon.
"""


def test_editing_one_paragraph_embeds_one_chunk(postgres, tmp_path):
    env = {"POSTGRES_URI": postgres.uri}

    def build():
        """Return how many chunks were embedded, and how many deleted."""
        done = command("run", EXAMPLE, "--local", "--workers", 1, "--json", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        report = json.loads(done.stdout)["steps"]["Embed"]["report"]
        return report["built"], report["deleted"]

    def best_match(question):
        done = command(EXAMPLE, question, program=sys.executable, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()[0]

    def row_versions():
        return dict(postgres.execute("SELECT text, xmin::text FROM passages").fetchall())

    docs = tmp_path / "docs"
    (docs / "home").mkdir(parents=True)
    (docs / "home" / "pets.md").write_text(PETS)
    (docs / "food.md").write_text("Bake the loaf for forty minutes.\n\n" + "Stir well. " * 100)
    assert build() == (5, 0)
    before = row_versions()
    assert best_match("making bread") == "food.md: Bake the loaf for forty minutes."

    parrots = "Parrots can learn to repeat human speech."
    (docs / "home" / "pets.md").write_text(
        PETS.replace("Dogs need a long walk every day.", parrots)
    )
    assert build() == (1, 1)
    after = row_versions()
    assert [text for text in after if after[text] != before.get(text)] == [parrots]
    assert len(after) == 5
    assert best_match("a bird that talks") == f"home/pets.md: {parrots}"

    (docs / "food.md").unlink()
    assert build() == (0, 3)
    assert len(row_versions()) == 2
