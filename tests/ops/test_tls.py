import json
import os
import random
import resource
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from base64 import b64encode
from contextlib import ExitStack, suppress

import pika
import pytest

from authority import Authority, openssl
from running import PATIENCE, refusal, refused_start

TLS = """
amqps = "127.0.0.1:0"
https = "127.0.0.1:0"
[tls]
certificate = "server.pem"
key = "server.key"
"""
OPTIONAL = TLS + 'client_ca = "ca.pem"\n'
REQUIRED = OPTIONAL + "require_client_certificate = true\n"
EXTERNAL = pika.credentials.ExternalCredentials()
# Under TLS 1.3 a client learns of its refusal only when it next reads.
REFUSED = (ssl.SSLError, pika.exceptions.AMQPConnectionError)
HEADER = b"AMQP\0\0\x09\x01"
HANDSHAKE_TIMEOUT = 10
reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def echo(connection, body=b"hello"):
    channel = connection.channel()
    channel.confirm_delivery()
    name = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish("", name, body)
    return channel.basic_get(name, auto_ack=True)[2] == body


def dial(port, context):
    plain = socket.create_connection(("127.0.0.1", port), PATIENCE)
    return context.wrap_socket(plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False)


class Tunnel:
    """A TLS client whose bytes go only when the test sends them."""

    def __init__(self, port, context):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_hostname="127.0.0.1")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def hello(self):
        with pytest.raises(ssl.SSLWantReadError):
            self.tls.do_handshake()
        return self.outgoing.read()

    def finish(self, step, *arguments):
        """Leaves unsent what the step writes last."""
        while True:
            try:
                return step(*arguments)
            except ssl.SSLWantReadError:
                self.socket.sendall(self.outgoing.read())
                assert self.incoming.write(self.socket.recv(65536))


def stalled_handshakes(stack, broker, context):
    """Clients that have sent nothing, half of their first message, and all of it."""
    tunnels = [stack.enter_context(Tunnel(broker.ports["amqps"], context)) for _ in range(3)]
    tunnels[1].socket.sendall(tunnels[1].hello()[:100])
    tunnels[2].socket.sendall(tunnels[2].hello())
    assert tunnels[2].socket.recv(1)
    return [tunnel.socket for tunnel in tunnels]


def read_to_end(stream):
    with suppress(ConnectionResetError):
        while stream.recv(65536):
            pass


def threads(broker, prefix):
    """The processor time, in ticks, and the niceness of each thread whose name begins so."""
    return [(int(each[11]) + int(each[12]), int(each[16])) for each in broker.threads(prefix).values()]


def served_name(port, context):
    with dial(port, context) as stream:
        return stream.getpeercert()["subject"][0][0][1]


def client_variables(broker, home):
    files = {"LEVERET_CA": "ca.pem", "LEVERET_CERTIFICATE": "client.pem", "LEVERET_KEY": "client.key"}
    url = f"https://127.0.0.1:{broker.ports['https']}"
    return {"LEVERET_URL": url} | {name: home / file for name, file in files.items()}


def first_user(name):
    return {"LEVERET_DEFAULT_USER": name, "LEVERET_DEFAULT_PASS": "unused"}


@pytest.mark.parametrize("key", [("rsa:2048",), ("ec", "-pkeyopt", "ec_paramgen_curve:P-384"), ("ed25519",)])
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_client_without_a_certificate(start, authority, key, version):
    authority.issue("server", "/CN=localhost", key)
    context = authority.trust()
    context.maximum_version = version
    broker = start(TLS)
    with broker.connect(tls=context) as secure, broker.connect() as plain:
        assert echo(secure) and echo(plain)


def test_messages_of_sizes_around_a_record_and_far_beyond(start, authority):
    with start(TLS).connect(tls=authority.trust()) as connection:
        for size in [0, 16_383, 16_384, 16_385, 131_072, 262_145, 20 << 20]:
            assert echo(connection, random.Random(size).randbytes(size)), size


def test_reader_that_stalls_holds_up_nobody_and_misses_nothing(start, authority):
    broker, bodies = start(TLS), [random.Random(seed).randbytes(seed * 997) for seed in range(300)]
    with broker.connect(tls=authority.trust()) as slow, broker.connect(tls=authority.trust()) as other:
        reader, writer, received = slow.channel(), other.channel(), []
        reader.queue_declare("jobs")
        reader.basic_consume("jobs", lambda *delivery: received.append(delivery[3]), auto_ack=True)
        writer.confirm_delivery()
        for body in bodies:
            writer.basic_publish("", "jobs", body)
        # What the reader has no room for stays in the queue, rather than in its connection.
        assert writer.queue_declare("jobs", passive=True).method.message_count > 50
        while len(received) < len(bodies):
            slow.process_data_events(PATIENCE)
        assert received == bodies


def test_bytes_that_come_one_at_a_time(start, authority):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tunnel = authority.trust().wrap_bio(incoming, outgoing, server_hostname="127.0.0.1")
    with socket.create_connection(("127.0.0.1", start(TLS).ports["amqps"]), PATIENCE) as stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def finish(step, *arguments):
            while True:
                try:
                    return step(*arguments)
                except ssl.SSLWantReadError:
                    for byte in outgoing.read():
                        stream.send(bytes([byte]))
                    assert incoming.write(stream.recv(65536))

        finish(tunnel.write, HEADER)
        assert b"Leveret" in finish(tunnel.read, 4096)


def test_bytes_that_come_with_the_end_of_the_handshake(start, authority):
    with Tunnel(start(TLS).ports["amqps"], authority.trust()) as tunnel:
        tunnel.finish(tunnel.tls.do_handshake)
        assert tunnel.outgoing.pending
        tunnel.tls.write(HEADER)
        assert b"Leveret" in tunnel.finish(tunnel.tls.read, 4096)


@reads_proc
@pytest.mark.parametrize(("scheme", "signer"), [("amqps", "handshake"), ("https", "control")])
def test_handshakes_take_no_time_of_a_reactor(start, authority, scheme, signer):
    authority.issue("server", "/CN=localhost", ("rsa:3072",))
    broker, context = start(TLS), authority.trust()

    def ticks(prefix):
        return sum(used for used, _ in threads(broker, prefix))

    signer_before, reactors_before = ticks(signer), ticks("reactor")
    for _ in range(2000):
        with Tunnel(broker.ports[scheme], context) as tunnel:
            tunnel.finish(tunnel.tls.do_handshake)
        if ticks(signer) >= signer_before + 40:
            break
    assert ticks(signer) - signer_before > 2 * (ticks("reactor") - reactors_before)


@reads_proc
def test_handshake_thread_yields_to_reactors_and_exists_only_for_amqps(start, authority):
    broker = start(TLS.replace("amqps", "# amqps"))
    assert threads(broker, "handshake") == []
    broker.stop()
    broker = start(TLS)
    broker.connect(tls=authority.trust()).close()
    assert max(nice for _, nice in threads(broker, "handshake")) == min(os.nice(0) + 5, 19)


def test_stalled_handshakes_hold_up_nobody_and_are_closed_in_time(start, authority):
    broker, began = start(TLS), time.monotonic()
    with ExitStack() as stack:
        stalled = stalled_handshakes(stack, broker, authority.trust())
        # This one stalls after TLS, on a reactor.
        late = stack.enter_context(Tunnel(broker.ports["amqps"], authority.trust()))
        late.finish(late.tls.do_handshake)
        late.socket.sendall(late.outgoing.read())
        with broker.connect(tls=authority.trust()) as connection:
            for stream in [*stalled, late.socket]:
                read_to_end(stream)
                assert time.monotonic() - began >= HANDSHAKE_TIMEOUT
            assert echo(connection)


def test_stop_closes_stalled_handshakes(start, authority):
    broker = start(TLS)
    with ExitStack() as stack:
        stalled = stalled_handshakes(stack, broker, authority.trust())
        broker.stop()
        for stream in stalled:
            read_to_end(stream)


def refusals_beside_stalled_handshakes(broker, context):
    """Whether a plain and a secure client are refused, while stalled handshakes hold all the room for clients."""
    # Sixteen descriptors are reserved, which leaves nine for clients.
    limit = len(os.listdir(f"/proc/{broker.process.pid}/fd")) + 16 + 9
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    refusals = []
    with ExitStack() as stack:
        for _ in range(4):
            stalled_handshakes(stack, broker, context)
        for tls in [None, context]:
            try:
                broker.connect(tls=tls).close()
                refusals.append(False)
            except pika.exceptions.AMQPConnectionError as error:
                assert "connection limit is reached" in str(error)
                refusals.append(True)
    return refusals


@reads_proc
def test_stalled_handshakes_count_against_the_limit_on_open_files(start, authority):
    # A thread of the broker may close a temporary file meanwhile, and a client that gets its descriptor is rightly let
    # in. That is rare, whereas a broker that did not count the handshakes would let clients in at every attempt.
    for _ in range(5):
        broker = start(TLS)
        refusals = refusals_beside_stalled_handshakes(broker, authority.trust())
        if all(refusals):
            break
        broker.stop()
    assert refusals == [True, True]


def test_handshake_message_is_not_buffered_without_end(start, authority):
    broker = start(TLS)
    with socket.create_connection(("127.0.0.1", broker.ports["amqps"]), PATIENCE) as stream:
        # A hello of 16 MB, in records of 16 KiB.
        with suppress(ConnectionError):
            stream.sendall((b"\x16\x03\x01\x40\x00" + b"\x01\xff\xff\xff".ljust(0x4000, b"\0")) * 8)
        assert "TooLarge" in broker.logged("TLS failed")
        read_to_end(stream)


def test_renegotiation_is_refused(start, authority):
    command = ["openssl", "s_client", "-tls1_2", "-connect", f"127.0.0.1:{start(TLS).ports['amqps']}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as client:
        os.write(client.stdin.fileno(), b"R\n")
        assert b"no renegotiation" in client.stderr.read()


def test_last_bytes_are_followed_by_close_notify(start, authority):
    with dial(start(TLS).ports["amqps"], authority.trust()) as stream:
        stream.sendall(b"AMQP\1\1\0\0")
        assert (stream.recv(100), stream.recv(100)) == (HEADER, b"")


def test_plain_client_on_the_secure_port_is_logged(start, authority):
    broker = start(TLS)
    with socket.create_connection(("127.0.0.1", broker.ports["amqps"]), PATIENCE) as stream:
        stream.sendall(HEADER)
        assert f"127.0.0.1:{stream.getsockname()[1]}" in broker.logged("TLS failed")
    with broker.connect(tls=authority.trust()) as connection:
        assert echo(connection)


@pytest.mark.parametrize(
    ("setting", "subject", "user"),
    [
        ("", "/C=GB/O=Hares, Ltd/CN=alice", r"CN=alice,O=Hares\, Ltd,C=GB"),
        (
            "",
            "/DC=org/street=x/postalCode=1/GN=Al/CN=alice/emailAddress=a@example.org",
            "EMAILADDRESS=a@example.org,CN=alice,GIVENNAME=Al,2.5.4.17=1,2.5.4.9=x,DC=org",
        ),
        ('user_from = "common_name"', "/O=Hares/CN=alice", "alice"),
    ],
)
def test_certificate_logs_its_user_in(start, authority, setting, subject, user):
    broker = start(OPTIONAL + setting, env=first_user(user))
    with broker.connect(tls=authority.trust(authority.issue("client", subject)), credentials=EXTERNAL) as connection:
        assert echo(connection)
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        broker.connect(tls=authority.trust(authority.issue("stranger", "/CN=mallory")), credentials=EXTERNAL)
    assert "mallory" in broker.logged("login refused")


@pytest.mark.parametrize(
    ("setting", "strings", "subject", "names"),
    [
        ("", "utf8only", "/O=Müller/CN=a~李", ["CN=a~李,O=Müller", r"CN=a\7E\E6\9D\8E,O=M\C3\BCller"]),
        ("", "default", "/O=Müller/CN=é 李", [r"CN=\C3\A9 \E6\9D\8E,O=M\C3\BCller"]),
        ("", "utf8only", "/CN= #a=b;~ ", [r"CN=\ #a=b\;~\ ", r"CN=\ #a=b\;\7E\ "]),
        (
            "",
            "utf8only",
            "/SN=a/initials=c/generationQualifier=d/title=e/serialNumber=1/pseudonym=p/UID=u/L=l/ST=s/OU=~",
            [r"OU=\7E,ST=s,L=l,UID=u,PSEUDONYM=p,SERIALNUMBER=1,TITLE=e,GENERATIONQUALIFIER=d,INITIALS=c,SN=a"],
        ),
        (
            "",
            "utf8only",
            "/dnQualifier=q/businessCategory=b/jurisdictionC=US/unstructuredName=u/x121Address=1",
            ["2.5.4.24=1,1.2.840.113549.1.9.2=u,1.3.6.1.4.1.311.60.2.1.3=US,2.5.4.15=b,2.5.4.46=q"],
        ),
        ("", "utf8only", "/mail=m@x", ["MAIL=m@x", r"0.9.2342.19200300.100.1.3=\<\<22\,3\,109\,64\,120\>\>"]),
        ('user_from = "common_name"', "utf8only", "/CN=a/CN=b", ["a", "a,b"]),
        ('user_from = "common_name"', "default", "/CN=José", ["José"]),
    ],
)
def test_certificate_user_is_found_in_either_spelling(start, authority, tmp_path, setting, strings, subject, names):
    """The last name is the one that RabbitMQ 4.2.5 gives. The first wins if both users exist."""
    (tmp_path / "openssl.cnf").write_text(f"[req]\nstring_mask = {strings}\ndistinguished_name = none\n[none]\n")
    context = authority.trust(authority.issue("client", subject, options=["-config", "openssl.cnf"]))
    broker = start("log.level = 'debug'\nlog.format = 'json'" + OPTIONAL + setting)
    for name in reversed(names):
        broker.admin("add", "user", name, "--no-password")
        broker.admin("add", "permission", name)
        broker.connect(tls=context, credentials=EXTERNAL).close()
        assert json.loads(broker.logged("connection opened"))["user"] == name


def test_optional_certificate_leaves_passwords_working(start, authority):
    broker = start(OPTIONAL)
    for identity in [None, authority.issue("client", "/CN=nobody")]:
        with broker.connect(tls=authority.trust(identity)) as connection:
            assert echo(connection)
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        broker.connect(tls=authority.trust(), credentials=EXTERNAL)


@pytest.mark.parametrize("config", [OPTIONAL, REQUIRED], ids=["optional", "required"])
def test_certificate_from_another_authority_is_refused(start, authority, tmp_path, config):
    broker, forged = (
        start(config, env=first_user("CN=alice")),
        Authority(tmp_path, "other").issue("forged", "/CN=alice"),
    )
    with pytest.raises(REFUSED):
        broker.connect(tls=authority.trust(forged), credentials=EXTERNAL)
    assert "UnknownIssuer" in broker.logged("TLS failed")


def test_required_certificate_is_required_on_both_ports(start, authority):
    broker, certified = start(REQUIRED), authority.trust(authority.issue("client", "/CN=alice"))
    with pytest.raises(REFUSED):
        broker.connect(tls=authority.trust())
    with broker.connect(tls=certified) as connection:
        assert echo(connection)
    login = {"Authorization": "Basic " + b64encode(b"guest:guest").decode()}
    request = urllib.request.Request(f"https://127.0.0.1:{broker.ports['https']}/api/overview", headers=login)
    with pytest.raises(OSError):
        urllib.request.urlopen(request, context=authority.trust(), timeout=PATIENCE)
    with urllib.request.urlopen(request, context=certified, timeout=PATIENCE) as answer:
        protocols = {listener["protocol"] for listener in json.load(answer)["listeners"]}
    assert protocols == {"amqp", "amqp/ssl", "http", "https"}


def test_admin_commands_over_tls(start, authority, tmp_path):
    broker = start(REQUIRED)
    authority.issue("client", "/CN=alice")
    env = {"LEVERET_URL": f"https://127.0.0.1:{broker.ports['https']}"}
    env |= {"LEVERET_CERTIFICATE": tmp_path / "client.pem", "LEVERET_KEY": tmp_path / "client.key"}
    distrust = {"LEVERET_CA": Authority(tmp_path, "other").path}
    assert "LEVERET_CA" in refusal(broker.attempt("status", env=env | distrust))
    with broker.connect(tls=authority.trust("client")):
        [connection] = broker.list("connections", env=env | {"LEVERET_CA": authority.path})
    assert (connection["ssl"], connection["ssl_protocol"]) == (True, "tlsv1.3")


@pytest.mark.parametrize("curve", ["P-256", "P-384"])
@pytest.mark.parametrize(
    "commands",
    [["ec -no_public", "pkcs8 -topk8 -nocrypt"], ["ec -no_public"], ["ec -conv_form compressed"]],
    ids=["as from keytool", "SEC 1", "compressed"],
)
def test_key_without_its_full_public_half(start, authority, tmp_path, curve, commands):
    for name in ["server", "client"]:
        authority.issue(name, "/CN=localhost", ("ec", "-pkeyopt", f"ec_paramgen_curve:{curve}"))
        for command in commands:
            (tmp_path / f"{name}.key").write_text(openssl(tmp_path, *command.split(), "-in", f"{name}.key"))
    broker = start(REQUIRED)
    assert broker.list("queues", env=client_variables(broker, tmp_path)) == []


def test_admin_command_names_a_key_that_it_cannot_use(start, authority, tmp_path):
    broker = start(REQUIRED)
    authority.issue("client", "/CN=alice", ("ed448",))
    line = refusal(broker.attempt("status", env=client_variables(broker, tmp_path)))
    assert "client.key: the key's algorithm is Ed448" in line


def test_plain_listeners_can_be_off(start, authority):
    broker = start('amqp = "off"\nhttp = "off"' + TLS, amqp=None)
    assert list(broker.ports) == ["amqps", "https"]
    with broker.connect(tls=authority.trust()) as connection:
        assert echo(connection)


def test_reload_takes_new_files_and_keeps_connections(start, authority, tmp_path):
    broker, old = start(OPTIONAL), authority.trust(authority.issue("client", "/CN=alice"))
    with broker.connect(tls=old) as connection:
        renewed = Authority(tmp_path, "next")
        renewed.issue("server", "/CN=renewed")
        authority.path.write_text(renewed.path.read_text())
        assert "were reloaded" in broker.reload()
        assert [served_name(broker.ports[scheme], renewed.trust()) for scheme in ["amqps", "https"]] == ["renewed"] * 2
        with pytest.raises(REFUSED):
            broker.connect(tls=renewed.trust("client"))
        assert echo(connection)


def test_reload_of_a_bad_file_keeps_the_old_ones(start, authority, tmp_path):
    broker = start(TLS)
    authority.issue("renewed", "/CN=renewed")
    (tmp_path / "renewed.pem").rename(tmp_path / "server.pem")
    assert "server.key: this is not the key" in broker.reload()
    assert served_name(broker.ports["amqps"], authority.trust()) == "localhost"


def test_one_file_from_windows_with_key_and_chain(start, authority, tmp_path):
    text = "".join((tmp_path / name).read_text() for name in ["server.key", "server.pem", "ca.pem"])
    (tmp_path / "all.pem").write_text(text, encoding="utf-8-sig", newline="\r\n")
    broker = start(TLS.replace("server.pem", "all.pem").replace("server.key", "all.pem"))
    assert served_name(broker.ports["amqps"], authority.trust()) == "localhost"


@pytest.mark.parametrize(
    ("spoiled", "command", "cause"),
    [
        ("server.key", "pkey -in server.key -aes128 -passout pass:secret", "passphrase"),
        ("server.key", "pkey -in ca.key", "not the key of"),
        ("server.key", "x509 -in ca.pem", "PRIVATE KEY"),
        ("server.key", "genrsa 1024", "is RSA of 1024 bits; use RSA of 2048"),
        ("server.key", "genrsa -traditional 2560", "is RSA of 2560 bits"),
        ("server.key", "genrsa -primes 4 4352", "is RSA of 4352 bits"),
        ("server.key", "genrsa -primes 3 2048", "more than two primes"),
        ("server.key", "genrsa -3 2048", "public exponent"),
        ("server.key", "genpkey -algorithm RSA-PSS", "algorithm is RSASSA-PSS"),
        ("server.key", "genpkey -algorithm ed448", "algorithm is Ed448"),
        ("server.key", "ecparam -genkey -name secp521r1", "on the curve secp521r1"),
        ("server.key", "ec -in server.key -param_enc explicit", "does not name its curve"),
        ("server.key", "ec -in ca.key -no_public", "not the key of"),
        ("server.pem", "x509 -in server.pem -outform der", "DER"),
        ("server.pem", "pkey -in server.key", "CERTIFICATE"),
        ("ca.pem", "pkey -in ca.key", "CERTIFICATE"),
    ],
)
def test_unusable_file_is_named_with_the_cause(authority, tmp_path, spoiled, command, cause):
    program, *arguments = command.split()
    openssl(tmp_path, program, "-out", "spoiled", *arguments)
    (tmp_path / "spoiled").rename(tmp_path / spoiled)
    line = refused_start(tmp_path, OPTIONAL)
    assert f"{spoiled}: " in line and cause in line
