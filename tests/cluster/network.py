"""TCP proxies between the nodes of a cluster, which can hold up or break their links.

Each node's entry of --peers is its proxy, and it listens elsewhere, by peer_listen. So no node ever learns an address
that leads around a proxy. A proxy reads who has dialled from the link's Hello. It cannot with TLS, and then lets all pass.
"""

import asyncio
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass

KINDS = ("probe", "control", "catalog", "data", "management", "replication")
# Where the opener's bytes have the kind of link: after its greeting, its proof, and the Hello's length and type.
KIND_OFFSET = 44 + 32 + 4 + 1


@dataclass(eq=False)
class Link:
    acceptor: str
    writers: list
    start: bytes = b""
    # These two are unknown until the Hello has come.
    opener: str | None = None
    kind: str | None = None

    def read_hello(self, data):
        self.start = (self.start + data)[:256]
        hello = self.start[KIND_OFFSET:]
        if self.start.startswith(b"LEVERETP") and len(hello) > 2 and len(hello) >= 2 + hello[1]:
            self.kind, self.opener = KINDS[hello[0]], hello[2 : 2 + hello[1]].decode()

    def reset(self):
        for writer in self.writers:
            with suppress(OSError):
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()


class Network:
    """Nodes are given as objects or by name. `kinds` are some of KINDS. Each change holds when its call returns."""

    def __init__(self):
        # Set it to a dict, to get all the bytes of each link that are read from then on, by the link and the sender.
        self.recording = None
        self._names, self._servers, self._links = [], [], set()
        # Of (sender, receiver, kind), and of (opener, acceptor, kind).
        self._held, self._refused = set(), set()
        self._changed = asyncio.Condition()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def stall(self, x, y, kinds=KINDS):
        """No byte passes between the two, and nothing is lost. That is how TCP sees a partition."""
        self.stall_one_way(x, y, kinds)
        self.stall_one_way(y, x, kinds)

    def stall_one_way(self, sender, receiver, kinds=KINDS):
        self._run(self._change(self._held, sender, receiver, kinds))

    def release(self, x, y):
        """Ends the stalls between the two, and leaves all others."""

        async def release():
            async with self._changed:
                self._held -= {rule for rule in self._held if {*rule[:2]} == {str(x), str(y)}}
                self._changed.notify_all()

        self._run(release())

    def isolate(self, node):
        """Stalls it from all the others."""
        for other in self._names:
            self.stall(node, other)

    def cut(self, x, y, kinds=KINDS):
        """Resets the links between the two, and each new one."""
        self.cut_one_way(x, y, kinds)
        self.cut_one_way(y, x, kinds)

    def cut_one_way(self, opener, acceptor, kinds=KINDS):
        """Resets the links that `opener` has dialled or will dial. The other can still dial it."""
        self._run(self._change(self._refused, opener, acceptor, kinds))

    def heal(self):
        async def clear():
            async with self._changed:
                self._held.clear()
                self._refused.clear()
                self._changed.notify_all()

        self._run(clear())

    def add(self, name, port):
        """Starts the proxy of a node that listens on `port`, and returns the proxy's own port."""
        server = self._run(asyncio.start_server(lambda *client: self._serve(name, port, *client), "127.0.0.1", 0))
        self._names.append(name)
        self._servers.append(server)
        return server.sockets[0].getsockname()[1]

    def close(self):
        async def close():
            for server in self._servers:
                server.close()
            for link in self._links:
                link.reset()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        self.heal()
        self._run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _change(self, rules, source, target, kinds):
        rules.update((str(source), str(target), kind) for kind in kinds)
        for link in self._links:
            if self._is_refused(link):
                link.reset()

    def _is_refused(self, link):
        return (link.opener, link.acceptor, link.kind) in self._refused

    async def _serve(self, name, port, reader, writer):
        link = Link(name, [writer])
        self._links.add(link)
        try:
            node_reader, node_writer = await asyncio.open_connection("127.0.0.1", port)
            link.writers.append(node_writer)
            await asyncio.gather(
                self._copy(link, reader, node_writer, True), self._copy(link, node_reader, writer, False)
            )
        except OSError:
            link.reset()
        finally:
            self._links.discard(link)

    async def _copy(self, link, reader, writer, is_from_opener):
        def may_pass():
            ends = (link.opener, link.acceptor) if is_from_opener else (link.acceptor, link.opener)
            return (*ends, link.kind) not in self._held

        while True:
            try:
                data = await reader.read(1 << 16)
            except OSError:
                data = None
            if data and is_from_opener and link.opener is None:
                link.read_hello(data)
            if data and self.recording is not None:
                self.recording.setdefault((link, is_from_opener), bytearray()).extend(data)
            # The end of a link is held up like its bytes.
            async with self._changed:
                await self._changed.wait_for(may_pass)
            if data is None or self._is_refused(link):
                return link.reset()
            if not data or writer.is_closing():
                return writer.close()
            writer.write(data)
            with suppress(OSError):
                await writer.drain()
