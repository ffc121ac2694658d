"""Settings from the environment, `--check`, and the commands and routes that a supervisor uses."""

import http.client
import json
import re
import socket
import tomllib

import pika
import pytest

from running import PATIENCE, broker_flags, leveret, refusal, refused_start
from test_config import ALICE, NODE_A, PROJECT, can_log_in, definitions

DURABLE = {"durable": True}


def packaged_keys():
    packaged = tomllib.loads(re.sub(r"(?m)^#(?=\S)", "", (PROJECT / "packaging/leveret.toml").read_text()))
    for name, value in packaged.items():
        yield from (f"{name}_{key}" for key in value) if isinstance(value, dict) else [name]


def check(home, config="", env=None):
    return leveret("--check", *broker_flags(home, config), env=env)


@pytest.mark.parametrize("key", list(packaged_keys()))
def test_every_key_is_read_from_its_variable(tmp_path, key):
    variable = f"LEVERET_{key.upper()}"
    assert f"{variable} is not UTF-8" in refusal(check(tmp_path, env={variable: "\udcff"}))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"LEVERET_AMQPS": "5671"}, "LEVERET_AMQPS: expected HOST:PORT"),
        ({"LEVERET_HEARTBEAT": "60s"}, "LEVERET_HEARTBEAT: invalid type"),
        ({"LEVERET_CHANNEL_MAX": "-1"}, "LEVERET_CHANNEL_MAX: invalid value"),
        ({"LEVERET_CONSUMER_TIMEOUT": "30m"}, "LEVERET_CONSUMER_TIMEOUT: expected a number of milliseconds"),
        ({"LEVERET_EVENT_EXCHANGE": "maybe"}, "LEVERET_EVENT_EXCHANGE: invalid type"),
        ({"LEVERET_LOG_LEVEL": '"debug"'}, "LEVERET_LOG_LEVEL: unknown variant"),
        ({"LEVERET_MEMORY_LIMIT": "200%"}, "LEVERET_MEMORY_LIMIT: a share must be"),
        ({"LEVERET_LOOPBACK_USERS": "[guest]"}, "LEVERET_LOOPBACK_USERS: expected names with commas"),
        ({"LEVERET_LOOPBACK_USERS": "guest;admin"}, "LEVERET_LOOPBACK_USERS: expected names with commas"),
        ({"LEVERET_LOOPBACK_USERS": "guest\nadmin"}, "LEVERET_LOOPBACK_USERS: expected names with commas"),
        ({"LEVERET_DATA_DIR": '"/var/lib/leveret"'}, "LEVERET_DATA_DIR: the quotes around"),
        ({"LEVERET_DEFAULT_VHOST": "'shop'"}, "LEVERET_DEFAULT_VHOST: the quotes around"),
        ({"LEVERET_TLS_KEY": "k"}, "LEVERET_TLS_KEY also needs LEVERET_TLS_CERTIFICATE"),
        ({"LEVERET_DEFAULT_PASS_FILE": "/absent"}, "LEVERET_DEFAULT_PASS_FILE: /absent: No such file"),
        ({"LEVERET_DEFAULT_PASS_FILE": "/dev/null"}, "it is empty"),
        ({"LEVERET_DEFAULT_PASS": "a", "LEVERET_DEFAULT_PASS_FILE": "b"}, "are both set"),
    ],
)
def test_mistake_names_its_variable(tmp_path, env, expected):
    assert expected in refused_start(tmp_path, "", env=env)


def test_variables_win_over_the_file_and_flags_over_them(start):
    env = {"LEVERET_AMQP": "off", "LEVERET_HTTP": "off\r", "LEVERET_METRICS": "", "LEVERET_LOG_FORMAT": "JSON"}
    broker = start("http = '127.0.0.1:0'\nmetrics = '127.0.0.1:0'\nlog.level = 'warn'", env=env)
    assert list(broker.ports) == ["amqp", "metrics"] and not can_log_in(broker, "nobody")
    assert json.loads(broker.logged("login refused"))["level"] == "WARN"


def test_a_table_may_be_split_and_a_variable_s_path_starts_at_the_working_directory(
    start, authority, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path.parent)
    env = {"LEVERET_AMQPS": "127.0.0.1:0", "LEVERET_TLS_KEY": f"{tmp_path.name}/server.key"}
    assert "amqps" in start("tls.certificate = 'server.pem'", env=env).ports


def test_a_misspelt_variable_is_warned_of_and_those_of_kubernetes_are_not(tmp_path):
    env = {"LEVERET_HEARTBEATS": "5", "LEVERET_PORT_5672_TCP": "tcp://10.0.0.1:5672", "LEVERET_SERVICE_HOST": "h"}
    result = check(tmp_path, env=env)
    assert (result.returncode, result.stderr.count("\n")) == (0, 1) and "LEVERET_HEARTBEATS" in result.stderr


@pytest.mark.parametrize("variable", ["LEVERET_DEFAULT_USER_PASSWORD", "LEVERET_DEFAULT_PASS", "RABBITMQ_DEFAULT_PASS"])
def test_the_broker_and_the_commands_read_the_first_user_from_a_file(start, tmp_path, variable):
    (tmp_path / "password").write_text("\ufeff0123 \r\n", "utf-8")
    env = {"LEVERET_DEFAULT_USER": "alice", f"{variable}_FILE": str(tmp_path / "password")}
    broker = start(env=env)
    assert can_log_in(broker, "alice", "0123 ")
    assert [user["name"] for user in broker.list("users", env=env)] == ["alice"]
    assert broker.list("users", env={"LEVERET_USER": "alice", "LEVERET_PASSWORD_FILE": str(tmp_path / "password")})


def test_variables_from_a_file_of_windows(start, tmp_path):
    (tmp_path / "password").write_text("sesame\n")
    env = {"LEVERET_DEFAULT_USER": "alice\r", "LEVERET_DEFAULT_PASS_FILE": f"{tmp_path}/password\r"}
    broker = start(env=env)
    assert can_log_in(broker, "alice", "sesame")
    assert broker.list("users", env={"LEVERET_USER": "alice\r", "LEVERET_PASSWORD": "sesame\r"})


@pytest.mark.parametrize("text", ["sesame ", "\nsesame", "sesame\n  \n", "sesame\n# for the shop\n", '"sesame"'])
def test_stray_characters_in_the_first_password_are_warned_of(tmp_path, text):
    (tmp_path / "password").write_text(text)
    result = check(tmp_path, env={"LEVERET_DEFAULT_PASS_FILE": str(tmp_path / "password")})
    assert result.returncode == 0 and "password has spaces or quotes" in result.stderr and "sesame" not in result.stderr


def test_a_secret_s_file_is_read_once_so_it_may_be_a_pipe(tmp_path):
    env = {"LEVERET_CLUSTER_SECRET_FILE": "/dev/stdin"}
    assert leveret("--check", *broker_flags(tmp_path, NODE_A), env=env, stdin="sixteen bytes...\n").returncode == 0


def test_a_share_is_of_the_memory_that_the_default_is_of(start):
    limits = []
    for config in ("", "memory_limit = 0.3", "memory_limit = '15%'"):
        broker = start(config)
        limits.append(json.loads(broker.admin("status", "--json"))["node"]["mem_limit"])
        broker.stop()
    assert limits == pytest.approx([limits[0], limits[0] / 2, limits[0] / 4])


def is_let_in_under_a_foreign_name(broker, login="Basic Z3Vlc3Q6Z3Vlc3Q="):
    """Tests use only loopback, and a browser at a foreign name is the other case that `loopback_users` refuses."""
    connection = http.client.HTTPConnection("127.0.0.1", broker.ports["http"], timeout=PATIENCE)
    connection.request("GET", "/api/whoami", headers={"Authorization": login, "Host": "mq", "Origin": "http://mq"})
    return connection.getresponse().status == 200


@pytest.mark.parametrize(
    ("config", "env", "expected"),
    [
        ("", {}, False),
        ("loopback_users = []", {}, True),
        ("loopback_users = ['admin']", {}, True),
        ("", {"LEVERET_LOOPBACK_USERS": ""}, True),
        ("loopback_users = []", {"LEVERET_LOOPBACK_USERS": "admin, guest"}, False),
        ("loopback_users = []", {"LEVERET_LOOPBACK_USERS": '["guest"]'}, False),
    ],
)
def test_loopback_users(start, config, env, expected):
    assert is_let_in_under_a_foreign_name(start(config, env=env)) == expected


@pytest.mark.parametrize(("given", "agreed"), [((7, 3), (7, 3)), ((0, 0), (0, 65535))])
def test_heartbeat_and_channel_max_are_offered(start, given, agreed):
    broker = start(f"heartbeat = {given[0]}", env={"LEVERET_CHANNEL_MAX": str(given[1])})
    with broker.connect():
        [connection] = broker.list("connections")
    assert (connection["timeout"], connection["channel_max"]) == agreed


def test_consumer_timeout_yields_to_a_queue_s_own(start):
    with start("consumer_timeout = 100").connect() as connection:
        patient, hasty = connection.channel(), connection.channel()
        for channel, name, arguments in [(patient, "patient", {"x-consumer-timeout": 600_000}), (hasty, "hasty", {})]:
            channel.queue_declare(name, arguments=arguments, **DURABLE)
            channel.basic_publish("", name, "m")
        patient.basic_consume("patient", lambda *_: None)
        # A client that is slow reads the close together with its consume-ok.
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="406"):
            hasty.basic_consume("hasty", lambda *_: None)
            hasty.start_consuming()
        assert patient.queue_declare("patient", passive=True).method.message_count == 0


def test_default_queue_type_yields_to_the_declaration_and_the_vhost(start, tmp_path):
    vhosts = [{"name": "/"}, {"name": "old", "metadata": {"default_queue_type": "classic"}}]
    queues = [{"vhost": vhost["name"], "name": f"imported to {vhost['name']}", **DURABLE} for vhost in vhosts]
    broker = start(definitions(tmp_path, vhosts=vhosts, queues=queues), env={"LEVERET_DEFAULT_QUEUE_TYPE": "quorum"})
    broker.admin("add", "permission", "guest", "--vhost", "old")
    with broker.connect() as connection:
        channel = connection.channel()
        for _ in range(2):
            channel.queue_declare("plain", **DURABLE)
        channel.queue_declare("named", arguments={"x-queue-type": "classic"}, **DURABLE)
        channel.queue_declare("own", exclusive=True)
        types = {queue["name"]: queue["type"] for queue in broker.list("queues")}
    assert sorted(name for name, kind in types.items() if kind == "quorum") == ["imported to /", "plain"]
    assert (len(types), [vhost["default_queue_type"] for vhost in broker.list("vhosts")]) == (5, ["quorum", "classic"])


def test_check_changes_nothing_and_works_beside_a_running_broker(start, tmp_path):
    assert (check(tmp_path, ALICE).returncode, (tmp_path / "data").exists()) == (0, False)
    broker = start()
    result = check(tmp_path, f"http = '127.0.0.1:{broker.ports['http']}'")
    assert (result.returncode, result.stdout, result.stderr) == (0, "The settings are good.\n", "")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("memory_limt = 1", "line 1: unknown key"),
        ("cores = [4000]", "core 4000 does not exist"),
        ("http = '0.0.0.0:1'\nmetrics = '127.0.0.1:1'", "http has that port"),
        ("amqps = '127.0.0.1:0'\n[tls]\ncertificate = 'absent.pem'\nkey = 'k'", "absent.pem: No such file"),
        ("definitions = 'definitions.json'", "tropic"),
    ],
)
def test_check_finds_what_would_stop_a_start(tmp_path, config, expected):
    definitions(tmp_path, exchanges=[{"vhost": "/", "name": "events", "type": "tropic"}])
    assert expected in refusal(check(tmp_path, config))


@pytest.mark.parametrize("listener", ["http", "metrics"])
def test_probes_and_ping_need_no_login_and_reveal_nothing(start, listener):
    broker = start("metrics = '127.0.0.1:0'\n" + ALICE)
    for path in ("/health/live", "/health/ready"):
        connection = http.client.HTTPConnection("127.0.0.1", broker.ports[listener], timeout=PATIENCE)
        connection.request("GET", path)
        answer = connection.getresponse()
        assert (answer.status, answer.read()) == (200, b"ok\n")
    env = {
        "LEVERET_HTTP": "off",
        "LEVERET_USER": "nobody",
        f"LEVERET_{listener.upper()}": f"0.0.0.0:{broker.ports[listener]}",
    }
    assert leveret("ping", env=env).stdout == "ready\n"


def test_ping_fails_where_nothing_serves():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no answer" in refusal(leveret("ping", "--url", f"127.0.0.1:{unused.getsockname()[1]}"))


def test_an_alarm_fails_status_on_request_and_never_ping(start):
    broker = start()
    assert broker.attempt("status", "--fail-on-alarm").returncode == 0
    broker.stop()
    broker = start("disk_free_limit = '1000 PB'")
    assert [broker.attempt(command).returncode for command in ("ping", "status")] == [0, 0]
    result = broker.attempt("status", "--fail-on-alarm", "--json")
    assert (result.returncode, json.loads(result.stdout)["node"]["disk_free_alarm"]) == (1, True)
    assert "disk alarm" in result.stderr
