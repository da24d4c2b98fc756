"""A proxy in front of the tests' Prefect server, which counts requests and can lose an answer."""

import re
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit

REQUEST = re.compile(rb"^([A-Z]+ /api/\S*) HTTP/1.1")
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Proxy(socketserver.ThreadingTCPServer):
    """The first request that ends in `lose` reaches the server, and is answered with a 502."""

    daemon_threads = True

    def __init__(self, api, lose):
        super().__init__(("127.0.0.1", 0), Connection)
        self.upstream = urlsplit(api).hostname, urlsplit(api).port
        self.api = f"http://127.0.0.1:{self.server_address[1]}/api"
        self.lose, self.requests = lose, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Connection(socketserver.BaseRequestHandler):
    losing = False

    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream, suppress(OSError):
            threading.Thread(target=self.answer, args=[upstream], daemon=True).start()
            while data := self.request.recv(65536):
                if found := REQUEST.match(data):
                    self.note(found[1].decode())
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def note(self, request):
        self.server.requests.append(request)
        if self.server.lose and request.endswith(self.server.lose):
            self.server.lose, self.losing = None, True

    def answer(self, upstream):
        with suppress(OSError):
            while (data := upstream.recv(65536)) and not self.losing:
                self.request.sendall(data)
            if self.losing:
                self.request.sendall(BAD_GATEWAY)
            self.request.shutdown(socket.SHUT_RDWR)
