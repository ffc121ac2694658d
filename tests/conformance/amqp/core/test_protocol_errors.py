import pytest

from codec import BODY, HEADER, METHOD, PROTOCOL_HEADER, frame, header_frame, method_frame
from harness import connection_error
from wire import Disconnected

PUBLISH = method_frame(1, "basic.publish", routing_key="conformance.nowhere")
QOS = method_frame(1, "basic.qos")
VIOLATIONS = {
    "bad frame end": (501, QOS[:-1] + b"\x00"),
    "unknown frame type": (501, frame(9, 1, b"")),
    "frame above frame_max": (501, PUBLISH + header_frame(1, 9000) + frame(BODY, 1, bytes(9000))),
    "truncated method": (501, frame(METHOD, 1, b"\x00\x32\x00\x0a\x00")),
    "header without publish": (505, header_frame(1, 0)),
    "body without publish": (505, frame(BODY, 1, b"abc")),
    "body instead of header": (505, PUBLISH + frame(BODY, 1, b"abc")),
    "method instead of header": (505, PUBLISH + QOS),
    "method instead of body": (505, PUBLISH + header_frame(1, 3) + QOS),
    "header of another class": (505, PUBLISH + frame(HEADER, 1, b"\x00\x32" + bytes(12))),
    "unopened channel": (504, method_frame(7, "basic.qos")),
    "channel opened twice": (504, method_frame(1, "channel.open")),
    "channel method on channel 0": (504, method_frame(0, "basic.qos")),
}


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_violation_closes_that_connection_only(broker, ch, violation):
    code, data = VIOLATIONS[violation]
    offender = broker.channel(frame_max=8192).connection
    offender.write(data)
    with connection_error(code):
        offender.wait_for_close()
    ch.sync()


@pytest.mark.parametrize(
    "header, answer",
    [
        (b"AMQP\x00\x00\x09\x07", PROTOCOL_HEADER),
        (b"NOT AMQP", b"AMQP"),
    ],
    ids=["other version", "other protocol"],
)
def test_bad_protocol_header_is_answered_with_a_supported_one(broker, header, answer):
    connection = broker.socket()
    connection.write(header)
    assert connection.read(8).startswith(answer)
    with pytest.raises(Disconnected):
        connection.read(1)
