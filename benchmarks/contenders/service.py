"""A paid HTTP service: it answers in 100 ms, keeps to a limit, and counts what it is paid for.

POST / takes a JSON list of texts. GET /count gives the counts, and GET /reset/N starts afresh with
a limit of N calls in any one second.
"""

import asyncio
import json
import sys
import time
from collections import deque
from contextlib import suppress

LATENCY = 0.1


async def read_message(reader):
    """The first line and the JSON body of an HTTP request or response."""
    first, *headers = (await reader.readuntil(b"\r\n\r\n")).lower().split(b"\r\n")
    length = sum(int(line[15:]) for line in headers if line.startswith(b"content-length:"))
    return first.decode().split(), json.loads(await reader.readexactly(length) or b"null")


def message(first, value):
    body = json.dumps(value).encode()
    return b"%s\r\nContent-Length: %d\r\n\r\n%s" % (first.encode(), len(body), body)


class Service:
    def __init__(self):
        self.reset(0)

    def reset(self, limit):
        self.limit, self.recent, self.in_flight, self.began = limit, deque(), 0, None
        self.counts = dict.fromkeys(["paid", "refused", "most_in_flight", "seconds"], 0)

    async def answer(self, path, texts):
        if path.startswith("/reset/"):
            self.reset(int(path[7:]))
        if path != "/":
            return "200 OK", self.counts
        counts, now = self.counts, time.monotonic()
        while self.recent and self.recent[0] <= now - 1:
            self.recent.popleft()
        if len(self.recent) >= self.limit > 0:
            counts["refused"] += 1
            return "429 Too Many Requests", None
        self.recent.append(now)
        self.began, self.in_flight = self.began or now, self.in_flight + 1
        counts["paid"] += len(texts)
        counts["most_in_flight"] = max(counts["most_in_flight"], self.in_flight)
        await asyncio.sleep(LATENCY)
        self.in_flight, counts["seconds"] = self.in_flight - 1, time.monotonic() - self.began
        return "200 OK", [vector(text) for text in texts]

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (_, path, _), texts = await read_message(reader)
                status, value = await self.answer(path, texts)
                writer.write(message(f"HTTP/1.1 {status}", value))
        writer.close()


def vector(text):
    return [ord(letter) / 128 for letter in text[-8:]]


async def main(port):
    server = await asyncio.start_server(Service().serve, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
