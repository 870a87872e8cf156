import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Server(HTTPServer):
    # `verify` sends a router 16 prompts at once, and by default only 5 connections may wait.
    request_queue_size = 32


@pytest.fixture
def stand_in():
    """Starts one on loopback, and returns its URL and the routes that are posted to it. With `workers`, a router."""

    def start(info, on_post=lambda route, body: None, key=None):
        posted = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if self.path == ("/workers" if "workers" in info else "/server_info"):
                    self.reply({"model_path": "model"} | info)
                else:
                    self.send_error(404)

            def do_POST(self):
                posted.append(self.path[1:].partition("_")[0])
                self.reply(on_post(posted[-1], json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "0")))

            def reply(self, content):
                self.send_response(401 if key and self.headers["Authorization"] != f"Bearer {key}" else 200)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

            def log_message(self, *_):
                pass

        server = stack.enter_context(Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", posted

    with ExitStack() as stack:
        yield start
