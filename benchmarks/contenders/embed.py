"""A builder that calls `service.py`. Its client is minimal, so that we time the builder."""

import asyncio
import json
import os

from service import message, read_message
from work import JOB, PORT, SOURCE, TARGET

from prefect_builders import MapBuilder, RetryLater
from prefect_builders.stores import MongoStore

SERVICE_PORT = int(os.environ["BENCH_SERVICE"])
OPTIONS = json.loads(JOB)


class Client:
    def __init__(self):
        self.idle = []

    async def embed(self, texts):
        opened = self.idle and self.idle.pop()
        reader, writer = opened or await asyncio.open_connection("127.0.0.1", SERVICE_PORT)
        writer.write(message("POST / HTTP/1.1", texts))
        (_, status, *_), vectors = await read_message(reader)
        self.idle.append((reader, writer))
        if status == "429":
            raise RetryLater(1)
        return [{"vector": vector} for vector in vectors]


class Embed(MapBuilder):
    def connect(self):
        super().connect()
        self.client = Client()

    def disconnect(self):
        for _, writer in self.client.idle:
            writer.close()


class EmbedOne(Embed):
    async def unary_function(self, item):
        return (await self.client.embed([item["text"]]))[0]


class EmbedMany(Embed):
    async def batch_function(self, items):
        return await self.client.embed([item["text"] for item in items])


source, target = (MongoStore("bench", n, "127.0.0.1", PORT, key="k") for n in (SOURCE, TARGET))
__builder__ = (EmbedMany if "batch_size" in OPTIONS else EmbedOne)(source, target, **OPTIONS)
