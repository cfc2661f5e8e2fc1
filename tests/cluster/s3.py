"""MinIO on loopback, with one bucket."""

import contextlib
import os
import select
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from unittest import mock

from pyarrow import fs

from tests.product.jobs import wait_until


@contextlib.contextmanager
def s3_server():
    """Points this process's environment at it, and gives the bucket's address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    clients = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing-only", "AWS_REGION": "us-east-1"}
    clients |= {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_EC2_METADATA_DISABLED": "true"}
    server = {"MINIO_ROOT_USER": "testing", "MINIO_ROOT_PASSWORD": "testing-only"}
    server |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, clients):
        arguments = ["minio", "server", "--quiet", "--address", address, f"{folder}/data"]
        process = subprocess.Popen(arguments, env=os.environ | server | {"HOME": folder}, stdout=subprocess.DEVNULL)

        def has_made_bucket():
            with contextlib.suppress(OSError):
                fs.FileSystem.from_uri("s3://studies?allow_bucket_creation=true")[0].create_dir("studies")
                return True

        try:
            wait_until(has_made_bucket, 60)
            yield "s3://studies"
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def outages():
    """Puts a proxy before the server, and gives a function that makes it drop all connections for some seconds."""
    host, port = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://").split(":")
    down_until = [0.0]

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as server, contextlib.suppress(OSError):
                other = {server: self.request, self.request: server}
                for end in other:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while (data := (ready := select.select(other, [], [])[0][0]).recv(65536)) and time.time() > down_until[
                    0
                ]:
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_address[1]}"):
                yield lambda seconds: down_until.__setitem__(0, time.time() + seconds)
        finally:
            proxy.shutdown()
