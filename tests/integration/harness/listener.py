"""An HTTP server that records what is posted to it. It stands in for a webhook or a collector of trace spans."""

import http.server
import threading
from contextlib import contextmanager


@contextmanager
def listening(statuses=()):
    """Runs the server, and yields its URL and a growing list of each request's body and the status that it got.

    The server answers with the given statuses first, and then with 200.
    """
    posts, answers = [], iter(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.rfile.read(int(self.headers["content-length"])), status := next(answers, 200)))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", posts
        finally:
            server.shutdown()
