import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def metadata_service(cloud, answers):
    """A cloud's service for spot notices. Each answer is an HTTP status, or a text with 200."""
    path, header, value = {
        "aws": ("/latest/meta-data/spot/instance-action", "X-aws-ec2-metadata-token", "a-token"),
        "gcp": ("/computeMetadata/v1/instance/preempted", "Metadata-Flavor", "Google"),
    }[cloud]

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            asks = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
            self.answer(value if self.path == "/latest/api/token" and asks else 400)

        def do_GET(self):
            known = (self.path, self.headers[header]) == (path, value)
            self.answer(answers.pop(0) if known and answers else 403)

        def answer(self, answer):
            status, text = (200, answer) if isinstance(answer, str) else (answer, "")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
