"""An HTTP server that keeps what is posted to it: a webhook, or a collector of spans."""

import http.server
import threading
from contextlib import contextmanager


@contextmanager
def listening(statuses=()):
    """Gives its address, and the bodies with the status that each got: first those given, and then 200."""
    heard, answers = [], iter(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append((self.rfile.read(int(self.headers["content-length"])), status := next(answers, 200)))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()
