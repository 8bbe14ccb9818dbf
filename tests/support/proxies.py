"""Proxies on loopback that lead every tunnel to one server, and a certificate for that server."""

import select
import socket
import ssl
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from socketserver import StreamRequestHandler, ThreadingTCPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class _Tunnel(StreamRequestHandler):
    """Speaks SOCKS 5 and HTTP's CONNECT."""

    rbufsize = 0

    def handle(self):
        read = self.rfile.read
        if read(1) == b"\5":
            read(read(1)[0])
            self.wfile.write(b"\5\0")
            self.request.recv(512)
            kind, reply = "socks", b"\5\0\0\1" + bytes(6)
        else:
            while self.rfile.readline().strip():
                pass
            kind, reply = "http", b"HTTP/1.1 200 OK\r\n\r\n"
        self.server.tunnels.append(kind)
        self.wfile.write(reply)
        with socket.create_connection(self.server.target) as onward:
            other = {self.request: onward, onward: self.request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


class _Proxy(ThreadingTCPServer):
    def handle_error(self, *_):
        pass  # a client has hung up


@contextmanager
def proxy_to(target):
    """`tunnels` has the kind of each that was made."""
    with _Proxy(("127.0.0.1", 0), _Tunnel) as server:
        server.target, server.tunnels = target, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def self_signed(path):
    """Write a certificate for localhost, with its key, and return a server's context."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context
