"""A stand-in for an identity provider: it signs tokens, and serves its keys over HTTPS on loopback."""

import json
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

AUDIENCE = "broker"


def new_key():
    return rsa.generate_private_key(65537, 2048)


def certificate(name, key, signer, extension):
    subject, authority = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, n)]) for n in (name, "authority"))
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(
        authority, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    return builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


class Keys(BaseHTTPRequestHandler):
    def do_GET(self):
        keys = [
            {**jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True), "kid": kid, "alg": "RS256"}
            for kid, key in self.server.keys.items()
        ]
        body = json.dumps({"keys": keys}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Issuer(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Keys)
        self.keys = {"first": new_key()}
        self.url, self.ca_file = f"https://127.0.0.1:{self.server_port}", folder / "ca.pem"
        authority, key, own = new_key(), new_key(), folder / "server.pem"
        self.ca_file.write_bytes(certificate("authority", authority, authority, x509.BasicConstraints(True, None)))
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        own.write_bytes(
            certificate("keys", key, authority, names)
            + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        )
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(own)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def token(self, *scopes, kid="first", key=None, algorithm="RS256", **claims):
        """Each scope gets the audience as its prefix. A claim of None is left out."""
        claims = {
            "iss": self.url,
            "sub": "alice",
            "aud": AUDIENCE,
            "exp": int(time.time()) + 600,
            "scope": " ".join(f"{AUDIENCE}.{scope}" for scope in scopes),
            **claims,
        }
        key = None if algorithm == "none" else key or self.keys[kid]
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, key, algorithm, {"kid": kid})
