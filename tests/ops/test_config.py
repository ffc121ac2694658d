import json
import re
import signal
import socket
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import pika
import pytest

from running import PATIENCE, leveret, refusal, refused_start, reserved_port

PROJECT = Path(__file__).parents[2]
ALICE = '[default_user]\nname = "alice"\npassword = "sesame"\nvhost = "shop"\n'
CLUSTER_KEYS = "node|peer|cluster_"
NODE_A = "node = 'a'\npeers = 'a=127.0.0.1:1'\n"
SECRET = "cluster_secret = 'sixteen bytes...'\n"


def can_log_in(broker, *login):
    try:
        broker.connect(*login).close()
    except pika.exceptions.AMQPConnectionError:
        return False
    return True


def test_version_is_that_of_the_first_line(broker):
    version = re.fullmatch(r"leveret (\d+\.\d+\.\d+)\n", leveret("--version").stdout)[1]
    first = broker.announcement.splitlines()[0]
    assert first == f"Leveret {version} is listening on amqp://127.0.0.1:{broker.ports['amqp']}"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("\n# limits\nmemory_limt = 1", "line 3: unknown key `memory_limt`"),
        ("[log]\nlevel = 'info'\nmemory_limit = 1", "line 3: unknown key `memory_limit`, expected `level` or `format`"),
        ("[log]\nlevel = 'loud'", "line 2: unknown variant `loud`"),
        ("\nmemory_limit = 'half'", "line 2: expected a number of bytes"),
        ("memory_limit = 1.5", "line 1: a share must be above 0"),
        ("loopback_users.guest = false", "or [] to let all of them in"),
        ("heartbeat = 70000", "line 1: invalid value"),
        ("consumer_timeout = 0", "line 1: expected a number of milliseconds above 0"),
        ("default_queue_type = 'lazy'", 'line 1: expected "classic"'),
        ("amqps = 5671", "line 1: expected HOST:PORT"),
        ("cores = '3-1'", "line 1: expected cores"),
        ("busy_poll = 1\nbusy_poll = 2", "line 2: duplicate key"),
        ("\n\ndata_dir = /var/lib/leveret", "line 3: "),
        ("[tls]\nkey = 'k'", "line 1: missing key `certificate`"),
        ("busy_poll\u00a0= 1", "no-break space"),
        ("log.level = \u201cinfo\u201d", "curly quotes"),
        ("listeners.tcp.default = 5672", "line 1: unknown key `listeners`"),
        ("amqps = '127.0.0.1:0'", "amqps needs a [tls] table"),
        ("[tls]\ncertificate = 'c'\nkey = 'k'", "nothing would use [tls]"),
        ("[tls]\ncertificate = 'c'\nkey = 'k'\nrequire_client_certificate = true", "need client_ca"),
        ("amqps = '127.0.0.1:0'\n[tls]\ncertificate = 'absent.pem'\nkey = 'k'", "absent.pem: No such file"),
        ("[default_user]\nname = 'alice'", "'alice' needs a password"),
        ("#[log]\nlevel = 'info'", "it belongs in the table [log]"),
        ("[log]\npassword = 'x'", "it belongs in the table [default_user]"),
        ("[log]\nbusy_poll = 1", "it belongs above the first table"),
        ("definitions = 'absent.json'", "absent.json: No such file"),
        ("node = 'a'", "--node is for a node of a cluster, and needs --peers"),
        ("peers = 'a=h:1,b=h:2'", "which of a, b this one is"),
        ("node = 'c'\npeers = 'a=h:1,b=h:2'", "must also have an entry for this node, c"),
        ("\nnode = 'Broker A'", "line 2: a node's name has"),
        ("\npeers = ['a=h:1', 'b=h']", "line 2: the address of node b must be HOST:PORT"),
        (NODE_A, "needs a secret, in LEVERET_CLUSTER_SECRET"),
        (NODE_A + "cluster_secret = 'fifteen bytes.. '", "cluster_secret must have at least 16 bytes"),
        (NODE_A + SECRET + "peer_listen = 'off'", "peer_listen needs a fixed port"),
        (NODE_A + SECRET + "[peer_tls]\ncertificate = 'c'\nkey = 'k'", "line 4: missing key `ca`"),
        (NODE_A + SECRET + "[peer_tls]\ncertificate = 'c'\nkey = 'k'\nca = 'absent.pem'", "absent.pem: No such file"),
        ("busy_poll = 1".encode("utf-16"), "save it as UTF-8"),
        ("# café".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_mistake_is_one_line_and_creates_nothing(tmp_path, config, expected):
    assert expected in refused_start(tmp_path, config)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("password", ["sesame", "12345678", "1.2345678"])
def test_mistake_beside_a_password_does_not_show_it(tmp_path, password):
    line = refused_start(tmp_path, f"[default_user]\npassword = {password}")
    assert "line 2: " in line and password not in line


@pytest.mark.parametrize("line", ["cluster_secret = 12345678", "cluster_secret = x12345678", "[peers]\nb = '12345678'"])
def test_mistake_beside_the_cluster_secret_does_not_show_it(tmp_path, line):
    assert "12345678" not in refused_start(tmp_path, line)


@pytest.mark.parametrize("flags", [["--amqp", "5672"], ["--cores"], ["--loud"], ["add"], ["--cores", "0", "status"]])
def test_mistake_in_the_flags_is_one_line(flags):
    assert refusal(leveret(*flags)).startswith("leveret: ")


def test_amqp_cannot_be_off_altogether(tmp_path):
    assert "amqps" in refused_start(tmp_path, "", amqp="off")


def test_taken_port_is_named_with_its_key(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        assert f"metrics on {address}" in refused_start(tmp_path, f"metrics = '{address}'")


def test_file_from_windows(start):
    assert can_log_in(start(ALICE.replace("\n", "\r\n").encode("utf-8-sig")), "alice", "sesame", "shop")


def test_flags_win_and_names_resolve(start, tmp_path):
    broker = start(
        "amqp = 'off'\nhttp = 'localhost:0'\ndata_dir = 'unused'", amqp="localhost:0", flags=["--http", "off"]
    )
    assert list(broker.ports) == ["amqp"] and can_log_in(broker)
    assert not (tmp_path / "unused").exists()


def test_metrics_listener_does_not_serve_the_api(start):
    base = f"http://127.0.0.1:{start('''metrics = '127.0.0.1:0' ''').ports['metrics']}"
    with urllib.request.urlopen(f"{base}/metrics", timeout=PATIENCE) as answer:
        assert b"rabbitmq_connections" in answer.read()
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"{base}/api/overview", timeout=PATIENCE)


@pytest.mark.parametrize(
    ("env", "login"),
    [
        ({"LEVERET_DEFAULT_USER": ""}, ("alice", "sesame", "shop")),
        (
            {"RABBITMQ_DEFAULT_USER": "bob", "RABBITMQ_DEFAULT_PASS": "b", "RABBITMQ_DEFAULT_VHOST": "v"},
            ("bob", "b", "v"),
        ),
        ({"LEVERET_DEFAULT_PASS": "ours", "RABBITMQ_DEFAULT_PASS": "theirs"}, ("alice", "ours", "shop")),
    ],
)
def test_default_user_replaces_guest(start, env, login):
    broker = start(ALICE, env=env)
    assert can_log_in(broker, *login) and not can_log_in(broker)


def test_default_user_changes_no_existing_data(start):
    start(ALICE).stop()
    broker = start(ALICE.replace("sesame", "changed"))
    assert "alice" in broker.logged("has no effect")
    assert can_log_in(broker, "alice", "sesame", "shop")


def definitions(home, **parts):
    (home / "definitions.json").write_text(json.dumps(parts), encoding="utf-8-sig")
    return "definitions = 'definitions.json'\n"


def test_definitions_are_there_at_every_start(start, tmp_path):
    config = definitions(tmp_path, queues=[{"vhost": "/", "name": "jobs", "durable": True}])
    for listeners in ["", "http = 'off'"]:
        broker = start(config + listeners)
        with broker.connect() as connection:
            assert connection.channel().queue_declare("jobs", passive=True).method.queue == "jobs"
            connection.channel().queue_delete("jobs")
        broker.stop()


def test_definitions_with_users_leave_guest_out(start, tmp_path):
    permission = {"user": "alice", "vhost": "/", "configure": "", "write": "", "read": ""}
    users = [{"name": "alice", "password": "sesame", "tags": []}]
    broker = start(definitions(tmp_path, users=users, vhosts=[{"name": "/"}], permissions=[permission]))
    assert can_log_in(broker, "alice", "sesame") and not can_log_in(broker)


def test_bad_definitions_stop_the_start(tmp_path):
    config = definitions(tmp_path, exchanges=[{"vhost": "/", "name": "events", "type": "tropic"}])
    line = refused_start(tmp_path, config)
    assert "definitions.json: " in line and "events" in line


@pytest.mark.parametrize("form", ["text", "json"])
def test_what_a_client_sends_stays_text_in_the_log(start, form):
    broker, name = start(f"log.format = '{form}'"), 'x"\nERROR forged\x1b[2J\x9b\u202e'
    assert not can_log_in(broker, name)
    line = broker.logged("login refused")
    assert "forged" in line and line[:-1].isprintable()
    assert form == "text" or name in json.loads(line)["cause"]


def test_json_log_has_names_as_they_are(start):
    name = 'wörker "1"'
    broker = start("log = { level = 'debug', format = 'json' }\n" + ALICE, env={"LEVERET_DEFAULT_USER": name})
    broker.connect(name, "sesame", "shop").close(reply_text="done")
    opened = json.loads(broker.logged("connection opened"))
    assert (opened["user"], opened["vhost"]) == (name, "shop")
    assert json.loads(broker.logged("closed by the client"))["reason"] == "done"
    assert broker.attempt("list", "queues").returncode == 1
    assert json.loads(broker.logged("refused an HTTP login"))["user"] == "guest"


@pytest.mark.parametrize(
    ("level", "expected"), [("debug", [True, True]), ("warn", [False, True]), ("error", [False, False])]
)
def test_log_level(start, level, expected):
    broker = start(f"log.level = '{level}'")
    assert can_log_in(broker) and not can_log_in(broker, "nobody")
    broker.stop()
    log = "".join(broker.log.queue)
    assert ["connection opened" in log, "login refused" in log] == expected


def test_hang_up_without_tls_does_not_stop_it(broker):
    broker.process.send_signal(signal.SIGHUP)
    assert " INFO " in broker.logged("TLS is not in use")
    assert can_log_in(broker)


def test_systemd_hears_of_start_and_stop(start, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("n") / "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path)
        systemd.settimeout(PATIENCE)
        broker = start(env={"NOTIFY_SOCKET": path})
        assert systemd.recv(100) == b"READY=1\n"
        broker.stop()
        assert systemd.recv(100) == b"STOPPING=1\n"


def test_packaged_file_and_the_manual_have_every_key(tmp_path):
    packaged = tomllib.loads(re.sub(r"(?m)^#(?=\S)", "", (PROJECT / "packaging/leveret.toml").read_text()))
    manual = (PROJECT / "docs/configuration.md").read_text()
    tables = {"": packaged} | {f"[{name}]\n": keys for name, keys in packaged.items() if isinstance(keys, dict)}
    for heading, keys in tables.items():
        known = re.findall(r"`(\w+)`", refused_start(tmp_path, heading + "unknown = 1").split("expected")[-1])
        assert sorted(known) == sorted(keys)
        assert [key for key in known if f"| `{key}` |" not in manual and f"`[{key}]`" not in manual] == []


def test_each_line_of_the_packaged_file_can_be_uncommented_alone(start, authority, tmp_path):
    packaged = (PROJECT / "packaging/leveret.toml").read_text().replace("/etc/leveret/", "")
    packaged = re.sub(r"[\d.]+:\d{4,}", "127.0.0.1:0", packaged).replace('"2,3"', '"all"')
    packaged = packaged.replace("login.example.com", "127.0.0.1:0")
    definitions(tmp_path, queues=[])
    # Only the settings for TLS and OAuth 2 depend on others. Those of a cluster have the next test.
    needs = {
        r"amqps|https|tls\.": "amqps|tls.certificate|tls.key",
        r"tls\.(require|user_from)": "tls.client_ca",
        r"oauth\.": "oauth.issuer|oauth.audience|oauth.jwks_url",
    }
    keys = re.findall(rf"(?m)^#(?!{CLUSTER_KEYS})(\S+) =", packaged)
    assert len(keys) > 15 and "level" in keys
    for key in keys:
        wanted = "|".join([key, *(others for pattern, others in needs.items() if re.match(pattern, key))])
        start(re.sub(rf"(?m)^#(?=({wanted}) =)", "", packaged)).stop()


def test_the_packaged_lines_for_a_cluster_start_a_node(start, authority):
    packaged = (PROJECT / "packaging/leveret.toml").read_text().replace("/etc/leveret/", "")
    packaged = re.sub(rf"(?m)^#(?={CLUSTER_KEYS})", "", packaged)
    authority.issue("node", "/CN=node")
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"
        config, env = packaged.replace("0.0.0.0:25672", address), {"LEVERET_CLUSTER_SECRET": "sixteen bytes..."}
        # The flag wins over the file's peers.
        broker = start(config, env=env, flags=["--peers", f"a={address}"])
    assert [node["name"] for node in json.loads(broker.admin("cluster", "status", "--json"))["nodes"]] == ["a"]
    assert can_log_in(broker)
