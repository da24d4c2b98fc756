"""`@cached` in a user's file, with a real client, on workers and through the command."""

import json

from tests.support.command import command

FILE = """
import openai
import pydantic

from prefect_builders import MapBuilder, cached
from prefect_builders.stores import SQLiteStore

client = openai.AsyncOpenAI(base_url="http://127.0.0.1:1", api_key="none")  # never called
MODEL = "small"


class Summary(pydantic.BaseModel):
    text: str


@cached
async def summarise(text):
    return Summary(text=f"{text} at {client.base_url.port}")


class Describe(MapBuilder):
    @cached
    def embed(self, summary):
        return [MODEL, summary.text]

    async def unary_function(self, item):
        return {"vector": self.embed(await summarise(item["text"]))}


products, vectors = (SQLiteStore("shop.db", name, key="k") for name in ("products", "vectors"))
__builder__ = Describe(products, vectors, concurrency=4)
"""


def test_a_new_model_repeats_no_summary(tmp_path):
    from prefect_builders.stores import SQLiteStore

    def run(text):
        (tmp_path / "shop.py").write_text(text)
        done = command("run", "shop.py", "--local", "--workers", 2, "--json", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        return report["built"], report["calls"], report["saved"]

    with SQLiteStore(tmp_path / "shop.db", "products", key="k") as products:
        products.update([{"k": k, "text": f"article {k}"} for k in range(20)])
    assert run(FILE) == (20, 40, 0)
    assert run(FILE.replace('"small"', '"large"')) == (20, 20, 20)
