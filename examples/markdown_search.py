"""Search a folder of Markdown by meaning, in PostgreSQL with pgvector.

    pip install ".[postgres]" huggingface-hub numpy onnxruntime "tokenizers>=1"
    export POSTGRES_URI=postgresql://localhost/search   # a database that can have pgvector
    export MARKDOWN_FOLDER=docs                         # the default
    prefect-builders run examples/markdown_search.py
    python examples/markdown_search.py "what happens when a worker crashes?"

One builder splits each file into paragraphs, and another embeds them. A paragraph's key comes from
its text, so editing, adding or moving one leaves the others as they are.
"""

import hashlib
import os
import sys

import numpy as np
import onnxruntime
import psycopg
from huggingface_hub import hf_hub_download
from pydantic import BaseModel
from tokenizers import Padding, Tokenizer, Truncation

from prefect_builders import FlatMapBuilder, MapBuilder
from prefect_builders.stores import EnvSecret, FolderSource, PostgresSink, SQLiteStore

MODEL = "Xenova/all-MiniLM-L6-v2"  # the ONNX copy of sentence-transformers/all-MiniLM-L6-v2
MOST_TOKENS = 256  # The model ignores the rest of a text.
MOST_WORDS = 120  # A longer paragraph is cut into several chunks, to stay within that.


class Encoder:
    """Turns texts into vectors of length 1, which are close if the texts have a similar meaning."""

    def __init__(self, model):
        tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        tokenizer.truncation = Truncation(max_length=MOST_TOKENS)
        tokenizer.padding = Padding()  # to the longest text of a batch
        self.tokenizer = tokenizer.compile()
        self.session = onnxruntime.InferenceSession(hf_hub_download(model, "onnx/model.onnx"))

    def encode(self, texts):
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [of_tokens] = self.session.run(["last_hidden_state"], inputs)
        sums = (of_tokens * mask[:, :, np.newaxis]).sum(axis=1)  # The mask leaves out the padding.
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()


def paragraphs(markdown):
    """Yield the words of each block between blank lines, apart from headings and fenced code."""
    words = []
    in_code = False
    for line in [*markdown.splitlines(), ""]:
        is_fence = line.lstrip().startswith("```")
        if is_fence:
            in_code = not in_code
        if line.strip() and not (in_code or is_fence or line.startswith("#")):
            words += line.split()
        elif words:
            yield words
            words = []


def split(file):
    """Return the file's chunks. A paragraph that it has twice gives one chunk."""
    chunks = {}
    for words in paragraphs(file["content"].decode()):
        for start in range(0, len(words), MOST_WORDS):
            text = " ".join(words[start : start + MOST_WORDS])
            digest = hashlib.sha256(text.encode()).hexdigest()[:16]
            chunks[text] = {"id": f"{file['path']}#{digest}", "file": file["path"], "text": text}
    return list(chunks.values())


class Passage(BaseModel):
    """A row of the table."""

    id: str
    file: str
    text: str
    embedding: list[float]


class Embed(MapBuilder):
    """Gives each chunk its vector. Each process loads the model once."""

    def connect(self):
        super().connect()
        self.encoder = Encoder(MODEL)

    def batch_function(self, chunks):
        vectors = self.encoder.encode([chunk["text"] for chunk in chunks])
        return [
            {"file": chunk["file"], "text": chunk["text"], "embedding": vector}
            for chunk, vector in zip(chunks, vectors, strict=True)
        ]

    def disconnect(self):
        del self.encoder


def search(question, count=3):
    """Return the file and the text of the passages that are nearest to the question."""
    [vector] = Encoder(MODEL).encode([question])
    nearest = "SELECT file, text FROM passages ORDER BY embedding <=> %s::vector LIMIT %s"
    with psycopg.connect(os.environ["POSTGRES_URI"]) as connection:
        return connection.execute(nearest, [str(vector), count]).fetchall()


files = FolderSource(os.environ.get("MARKDOWN_FOLDER", "docs"), "**/*.md")
chunks = SQLiteStore("markdown_search.db", "chunks", key="id")
passages = PostgresSink(
    EnvSecret("POSTGRES_URI"),
    "passages",
    key="id",
    state=SQLiteStore("markdown_search.db", "passages"),
    model=Passage,
    column_types={"embedding": "vector(384)"},
)

__builders__ = [
    FlatMapBuilder.from_function(split, files, chunks, delete_orphans=True),
    Embed(chunks, passages, batch_size=32, delete_orphans=True),
]

if __name__ == "__main__":
    for file, text in search(" ".join(sys.argv[1:])):
        print(f"{file}: {text}")
