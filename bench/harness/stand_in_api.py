"""A stand-in for the operator API, which serves fixed responses over TLS."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import trustme


@contextmanager
def stand_in_api(folder: Path, answers: Mapping[str, tuple[int, str]]) -> Iterator[dict[str, str]]:
    """Serves a fixed HTTP status and body for each path, and yields the variables that point `hawser` at the server."""

    class Handler(BaseHTTPRequestHandler):
        """Answers each GET from `answers`, and logs nothing."""

        def do_GET(self) -> None:
            code, body = answers[self.path]
            self.send_response(code)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            pass

    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca_file = str(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield {"HAWSER_URL": f"https://127.0.0.1:{server.server_port}", "HAWSER_CA_FILE": ca_file, "no_proxy": "*"}
        finally:
            server.shutdown()
