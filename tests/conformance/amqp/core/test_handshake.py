import pytest

from codec import plain
from harness import connection_error
from wire import ConnectionClosed, Disconnected


def test_start_offers_0_9_1_with_plain_login(broker):
    start = broker.socket().greet()
    assert (start.major, start.minor) == (0, 9)
    assert "PLAIN" in start.mechanisms.split()
    assert "en_US" in start.locales.split()
    assert start.properties["product"].kind == start.properties["version"].kind == "S"


def test_start_advertises_the_capabilities_clients_look_for(broker):
    offered = plain(broker.socket().greet().properties)["capabilities"]
    assert {name for name, value in offered.items() if value is True} >= {
        "publisher_confirms",
        "exchange_exchange_bindings",
        "basic.nack",
        "consumer_cancel_notify",
        "connection.blocked",
        "consumer_priorities",
        "authentication_failure_close",
        "per_consumer_qos",
        "direct_reply_to",
    }


def test_amqplain_login(broker):
    """The response is a field table without its length. py-amqp and php-amqplib default to it."""
    connection = broker.socket()
    assert "AMQPLAIN" in connection.greet().mechanisms.split()
    response = b"".join(
        bytes([len(key)]) + key + b"S" + len(value).to_bytes(4, "big") + value
        for key, value in [(b"LOGIN", connection.user.encode()), (b"PASSWORD", connection.password.encode())]
    )
    assert connection.log_in("AMQPLAIN", response).name == "connection.tune"


def test_wrong_password_is_refused(broker):
    connection = broker.socket()
    with connection_error(403):
        connection.open(response=f"\0{connection.user}\0not-the-password")


def test_wrong_password_just_disconnects_a_client_without_the_capability(broker):
    connection = broker.socket()
    with pytest.raises(Disconnected):
        connection.open(response=f"\0{connection.user}\0not-the-password", capabilities={})


def test_unknown_vhost_is_refused(broker):
    with connection_error(530, "connection.open"):
        broker.connect(vhost="conformance-no-such-vhost")


def test_tune_offers_workable_limits(broker):
    connection = broker.socket()
    connection.greet()
    offer = connection.log_in()
    assert offer.frame_max == 0 or offer.frame_max >= 131072
    assert offer.channel_max == 0 or offer.channel_max >= 2047
    assert offer.heartbeat > 0


def test_client_may_lower_channel_max(broker):
    connection = broker.connect(channel_max=2)
    connection.channel(1)
    connection.channel(2)
    with connection_error(530):
        connection.channel(3)


def test_frame_max_below_the_protocol_minimum_is_refused(broker):
    with pytest.raises((ConnectionClosed, Disconnected)):
        broker.connect(frame_max=4095)


def test_close_is_answered_with_channels_still_open(broker):
    connection = broker.channel().connection
    connection.close()
    assert connection.control.log[-1] == "connection.close-ok"
