"""AMQP 0-9-1 frames to and from bytes, keeping the field types that pika erases."""

import io
import struct
from collections import namedtuple

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8

# A table value with its type letter, for example Field("s", 7) for a 16-bit 7.
Field = namedtuple("Field", "kind value")
NUMBERS = {"t": "?", "b": "b", "B": "B", "s": "h", "u": "H", "I": "i", "i": "I", "l": "q", "f": "f", "d": "d", "T": "Q"}

# Argument kinds: B H I Q unsigned integers, s short string, S long string, F table, none a bit.
_CLOSE = "reply_code:H reply_text:s class_id:H method_id:H"
_TUNE = "channel_max:H frame_max:I heartbeat:H"
_LINK = "_:H destination:s source:s routing_key:s no_wait arguments:F"
METHODS = {
    "connection.start": (10, 10, "major:B minor:B properties:F mechanisms:S locales:S"),
    "connection.start-ok": (10, 11, "properties:F mechanism:s response:S locale:s"),
    "connection.tune": (10, 30, _TUNE),
    "connection.tune-ok": (10, 31, _TUNE),
    "connection.open": (10, 40, "virtual_host:s _:s __"),
    "connection.open-ok": (10, 41, "_:s"),
    "connection.close": (10, 50, _CLOSE),
    "connection.close-ok": (10, 51, ""),
    "connection.blocked": (10, 60, "reason:s"),
    "connection.unblocked": (10, 61, ""),
    "channel.open": (20, 10, "_:s"),
    "channel.open-ok": (20, 11, "_:S"),
    "channel.flow": (20, 20, "active"),
    "channel.flow-ok": (20, 21, "active"),
    "channel.close": (20, 40, _CLOSE),
    "channel.close-ok": (20, 41, ""),
    "exchange.declare": (40, 10, "_:H exchange:s type:s passive durable auto_delete internal no_wait arguments:F"),
    "exchange.declare-ok": (40, 11, ""),
    "exchange.delete": (40, 20, "_:H exchange:s if_unused no_wait"),
    "exchange.delete-ok": (40, 21, ""),
    "exchange.bind": (40, 30, _LINK),
    "exchange.bind-ok": (40, 31, ""),
    "exchange.unbind": (40, 40, _LINK),
    "exchange.unbind-ok": (40, 51, ""),
    "queue.declare": (50, 10, "_:H queue:s passive durable exclusive auto_delete no_wait arguments:F"),
    "queue.declare-ok": (50, 11, "queue:s message_count:I consumer_count:I"),
    "queue.bind": (50, 20, "_:H queue:s exchange:s routing_key:s no_wait arguments:F"),
    "queue.bind-ok": (50, 21, ""),
    "queue.purge": (50, 30, "_:H queue:s no_wait"),
    "queue.purge-ok": (50, 31, "message_count:I"),
    "queue.delete": (50, 40, "_:H queue:s if_unused if_empty no_wait"),
    "queue.delete-ok": (50, 41, "message_count:I"),
    "queue.unbind": (50, 50, "_:H queue:s exchange:s routing_key:s arguments:F"),
    "queue.unbind-ok": (50, 51, ""),
    "basic.qos": (60, 10, "prefetch_size:I prefetch_count:H global_"),
    "basic.qos-ok": (60, 11, ""),
    "basic.consume": (60, 20, "_:H queue:s consumer_tag:s no_local no_ack exclusive no_wait arguments:F"),
    "basic.consume-ok": (60, 21, "consumer_tag:s"),
    "basic.cancel": (60, 30, "consumer_tag:s no_wait"),
    "basic.cancel-ok": (60, 31, "consumer_tag:s"),
    "basic.publish": (60, 40, "_:H exchange:s routing_key:s mandatory immediate"),
    "basic.return": (60, 50, "reply_code:H reply_text:s exchange:s routing_key:s"),
    "basic.deliver": (60, 60, "consumer_tag:s delivery_tag:Q redelivered exchange:s routing_key:s"),
    "basic.get": (60, 70, "_:H queue:s no_ack"),
    "basic.get-ok": (60, 71, "delivery_tag:Q redelivered exchange:s routing_key:s message_count:I"),
    "basic.get-empty": (60, 72, "_:s"),
    "basic.ack": (60, 80, "delivery_tag:Q multiple"),
    "basic.reject": (60, 90, "delivery_tag:Q requeue"),
    "basic.recover": (60, 110, "requeue"),
    "basic.recover-ok": (60, 111, ""),
    "basic.nack": (60, 120, "delivery_tag:Q multiple requeue"),
    "confirm.select": (85, 10, "no_wait"),
    "confirm.select-ok": (85, 11, ""),
    "tx.select": (90, 10, ""),
    "tx.select-ok": (90, 11, ""),
    "tx.commit": (90, 20, ""),
    "tx.commit-ok": (90, 21, ""),
    "tx.rollback": (90, 30, ""),
    "tx.rollback-ok": (90, 31, ""),
}
NAMES = {spec[:2]: name for name, spec in METHODS.items()}
PROPERTIES = (
    "content_type:s content_encoding:s headers:F delivery_mode:B priority:B correlation_id:s "
    "reply_to:s expiration:s message_id:s timestamp:Q type:s user_id:s app_id:s cluster_id:s"
)


def _layout(spec):
    return [item.partition(":")[::2] for item in spec.split()]


def to_bytes(value):
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _write(kind, value):
    if kind == "F":
        items = (value or {}).items()
        return _write("S", b"".join(_write("s", k) + _write_field(v) for k, v in items))
    if kind in "sS":
        data = to_bytes(value or b"")
        return _write("B" if kind == "s" else "I", len(data)) + data
    return struct.pack(">" + kind, value or 0)


def _write_field(field):
    if not isinstance(field, Field):
        kinds = {bool: "t", int: "I", float: "d", str: "S", bytes: "x", list: "A", dict: "F"}
        field = Field("V" if field is None else kinds[type(field)], field)
    kind, value = field
    if kind in NUMBERS:
        data = struct.pack(">" + NUMBERS[kind], value)
    elif kind == "D":
        data = struct.pack(">BI", *value)
    elif kind == "A":
        data = _write("S", b"".join(map(_write_field, value)))
    elif kind == "V":
        data = b""
    else:
        data = _write("F" if kind == "F" else "S", value)
    return kind.encode() + data


def _read(kind, stream):
    if kind == "F":
        return dict(_read_all(stream, lambda s: (_read("s", s), _read_field(s))))
    if kind in "sS":
        size = _read("B" if kind == "s" else "I", stream)
        return stream.read(size).decode("utf-8", "surrogateescape")
    return struct.unpack(">" + kind, stream.read(struct.calcsize(">" + kind)))[0]


def _read_all(stream, read_one):
    size = _read("I", stream)
    inner = io.BytesIO(stream.read(size))
    while inner.tell() < size:
        yield read_one(inner)


def _read_field(stream):
    kind = stream.read(1).decode()
    if kind in NUMBERS:
        return Field(kind, _read(NUMBERS[kind], stream))
    if kind == "D":
        return Field(kind, (_read("B", stream), _read("I", stream)))
    if kind == "A":
        return Field(kind, list(_read_all(stream, _read_field)))
    if kind == "x":
        return Field(kind, stream.read(_read("I", stream)))
    assert kind in ("V", "S", "F"), f"unknown field type {kind!r}"
    return Field(kind, None if kind == "V" else _read(kind, stream))


def plain(value):
    """The same value with the type letters removed."""
    if isinstance(value, Field):
        return plain(value.value)
    if isinstance(value, dict):
        return {k: plain(v) for k, v in value.items()}
    return [plain(v) for v in value] if isinstance(value, list) else value


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def method_frame(channel, name, **fields):
    """Arguments left out are zero, empty or false."""
    class_id, method_id, spec = METHODS[name]
    out, bit = bytearray(struct.pack(">HH", class_id, method_id)), 0
    for key, kind in _layout(spec):
        value = fields.pop(key, None)
        if kind:
            out += _write(kind, value)
            bit = 0
        else:
            if bit == 0:
                out.append(0)
            out[-1] |= bool(value) << bit
            bit += 1
    assert not fields, f"{name} has no argument {list(fields)}"
    return frame(METHOD, channel, bytes(out))


def header_frame(channel, size, **properties):
    flags, out = 0, b""
    for index, (key, kind) in enumerate(_layout(PROPERTIES)):
        if (value := properties.pop(key, None)) is not None:
            flags |= 0x8000 >> index
            out += _write(kind, value)
    assert not properties, f"no such property {list(properties)}"
    return frame(HEADER, channel, struct.pack(">HHQH", 60, 0, size, flags) + out)


def read_method(payload):
    """Returns (name, arguments)."""
    stream, fields, bit = io.BytesIO(payload), {}, 0
    name = NAMES[_read("H", stream), _read("H", stream)]
    for key, kind in _layout(METHODS[name][2]):
        if kind:
            fields[key], bit = _read(kind, stream), 0
        else:
            if bit == 0:
                octet = _read("B", stream)
            fields[key] = bool(octet >> bit & 1)
            bit += 1
    assert not stream.read(), f"bytes left over after {name}"
    return name, fields


def read_header(payload):
    """Returns (body size, the properties that are present)."""
    stream = io.BytesIO(payload)
    class_id, weight, size, flags = struct.unpack(">HHQH", stream.read(14))
    assert (class_id, weight) == (60, 0)
    layout = enumerate(_layout(PROPERTIES))
    properties = {key: _read(kind, stream) for i, (key, kind) in layout if flags & 0x8000 >> i}
    assert not stream.read(), "bytes left over after the properties"
    return size, properties
