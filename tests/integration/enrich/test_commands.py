"""`plan`, `explain` and `retire` on an enricher."""

from prefect_builders.stores import SQLiteStore
from tests.support.command import command

SHOP = """
from prefect_builders import CopyBuilder, EnrichBuilder
from prefect_builders.stores import SQLiteStore

products, copies = (SQLiteStore("shop.db", name, key="k") for name in ("products", "copies"))


def slugify(product):
    return {"slug": product["name"].lower()}


def never(enriched):
    return False


slugs = EnrichBuilder.from_function(slugify, products, ["name", "nmae"], ["slug"], checks=[never])
copy = CopyBuilder(products, copies)
__builders__ = [slugs, copy]
"""


def test_an_enricher_from_its_first_plan_to_its_retirement(tmp_path):
    def run(*arguments, status=0):
        done = command(*arguments, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "shop.py").write_text(SHOP)
    with SQLiteStore(tmp_path / "shop.db", "products", key="k") as products:
        products.update({"k": 1, "name": "Tea"})
        assert "has 'nmae', which reads= names" in run("plan", "shop.py:slugs")
        run("run", "shop.py", "--local", status=1)
        assert '"slug": "tea"' in run("explain", "shop.py:slugs", 1)

        run("retire", "shop.py", "slugify", "--yes")
        assert products.query_one({}, {"_id": 0}) == {"k": 1, "name": "Tea"}
        run("run", "shop.py:copy", "--local")  # The failed check no longer holds it back.
