"""A crowd of TLS clients that connect all at once, as they do after a network fault."""

import selectors
import socket
import ssl
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from rig import Failure, raise_descriptor_limit

PROTOCOL_HEADER = b"AMQP\0\0\x09\x01"
TIMEOUT_SECONDS = 30


class Client:
    """It makes a full handshake, and is finished once the broker has answered its protocol header."""

    def __init__(self, context: ssl.SSLContext, host: str | None) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(self.incoming, self.outgoing, server_hostname=host)
        self.has_sent_header = False
        self.advance()

    def advance(self) -> bool:
        """Takes the steps that the bytes so far allow, and returns whether the client is finished."""
        with suppress(ssl.SSLWantReadError):
            if not self.has_sent_header:
                self.session.do_handshake()
                self.session.write(PROTOCOL_HEADER)
                self.has_sent_header = True
            return bool(self.session.read())
        return False


class Crowd:
    def __init__(self, uri: str, ca: Path, size: int) -> None:
        """Computes each client's first message now, so that they can all be sent within milliseconds."""
        raise_descriptor_limit()
        parts, context = urlsplit(uri), ssl.create_default_context(cafile=ca)
        self.address = (parts.hostname, parts.port)
        self.clients = [Client(context, parts.hostname) for _ in range(size)]

    def connect(self) -> None:
        """Returns when every client has finished and hung up."""
        with selectors.DefaultSelector() as selector, ExitStack() as sockets:
            for client in self.clients:
                connection = sockets.enter_context(socket.socket())
                connection.connect(self.address)
                connection.sendall(client.outgoing.read())
                selector.register(connection, selectors.EVENT_READ, (connection, client))
            while selector.get_map():
                if not (events := selector.select(TIMEOUT_SECONDS)):
                    raise Failure(f"{len(selector.get_map())} handshakes got no answer in {TIMEOUT_SECONDS} s")
                for key, _ in events:
                    connection, client = key.data
                    if not (data := connection.recv(1 << 16)):
                        raise Failure("the broker closed a connection during its handshake")
                    client.incoming.write(data)
                    if client.advance():
                        selector.unregister(connection)
                        connection.close()
                    elif answer := client.outgoing.read():
                        connection.sendall(answer)
