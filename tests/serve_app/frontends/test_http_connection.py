import gzip
import json
import socket

import pytest

from tests.support.client import Gate, background, given, until

LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


def body_of(values):
    return json.dumps({"inputs": [given("INT32", "INT32", [1, len(values)], values)]}).encode()


def post(body, headers=b"", model=b"echo"):
    head = b"POST /v2/models/%b/infer HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n"
    return head % (model, headers, len(body)) + body


def gated(gate):
    body = json.dumps({"inputs": [given("X", "BYTES", [1, 1], [str(gate.path)])]})
    return post(body.encode(), model=b"gated")


def read(stream):
    """The next answer's status, and its first output or its error."""
    version, status, _ = stream.readline().split(b" ", 2)
    assert version == b"HTTP/1.1"
    headers = dict(line.strip().lower().split(b": ") for line in iter(stream.readline, b"\r\n"))
    reply = json.loads(stream.read(int(headers.get(b"content-length", 0))) or "{}")
    return int(status), reply["outputs"][0]["data"] if "outputs" in reply else reply.get("error")


@pytest.fixture
def wire(client):
    with client.socket() as connection, connection.makefile("rb") as stream:
        yield connection, stream


def test_pipelined_requests_are_answered_in_order(wire):
    connection, stream = wire
    sent = [[index] * (40_000 if index % 7 == 3 else 1) for index in range(50)]
    background(connection.sendall, b"".join(post(body_of(values)) + LIVE for values in sent))
    for values in sent:
        assert (read(stream), read(stream)) == ((200, values), (200, None))


def test_a_request_sent_byte_by_byte(wire):
    connection, stream = wire
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for byte in post(body_of([5])):
        connection.send(bytes([byte]))
    assert read(stream) == (200, [5])


def test_chunked_body_with_a_trailer(wire):
    connection, stream = wire
    body = body_of([5])
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:]))
    head = b"POST /v2/models/echo/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    connection.sendall(head + chunks + b"0\r\nContent-Encoding: gzip\r\n\r\n")
    assert read(stream) == (200, [5])


def test_expect_continue(wire):
    connection, stream = wire
    head, body = post(body_of([5]), b"Expect: 100-continue\r\n").split(b"\r\n\r\n")
    connection.sendall(head + b"\r\n\r\n")
    assert read(stream) == (100, None)
    connection.sendall(body)
    assert read(stream) == (200, [5])


@pytest.mark.parametrize("count", [1, 50_000])
def test_an_offer_to_upgrade_is_passed_over(wire, count):
    connection, stream = wire
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    connection.sendall(post(body_of([5] * count), offer) + LIVE)
    assert (read(stream), read(stream)) == ((200, [5] * count), (200, None))


def test_http_1_0_closes(wire):
    connection, stream = wire
    connection.sendall(LIVE.replace(b"1.1", b"1.0"))
    assert (read(stream), stream.read()) == ((200, None), b"")


def test_a_half_closed_client_gets_its_answer(wire, tmp_path):
    connection, stream = wire
    gate = Gate(tmp_path / "gate")
    connection.sendall(gated(gate))
    connection.shutdown(socket.SHUT_WR)
    assert stream.peek(1)  # The server has noticed.
    gate.open()
    assert (read(stream)[0], stream.read()) == (200, b"")


def test_a_client_that_leaves_gives_up_its_place_in_the_queue(client, tmp_path):
    first, second = Gate(tmp_path / "first"), Gate(tmp_path / "second")
    running = first.enter(client)
    with client.socket() as connection:
        connection.sendall(gated(second))
        until(lambda: client.server.queued("gated") == 1)
    until(lambda: client.server.queued("gated") == 0)
    first.open()
    running.result()
    assert not second.reached


@pytest.mark.parametrize(
    ("data", "status", "says"),
    [
        (b"\x16\x03\x01 not HTTP", 400, "malformed"),
        (b"POST /v2 HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400, "malformed"),
        (b"GET /v2 HTTP/1.1\r\nX: " + b"x" * 200_000 + b"\r\n\r\n", 431, "headers"),
        (b"POST /v2 HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 400, "http_max_input_size"),
        (post(bytes(20_000_001)), 400, "http_max_input_size"),
        (
            b"POST /v2 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1400000\r\n"
            + bytes(0x1400000),
            400,
            "http_max_input_size",
        ),
        (b"CONNECT example:80 HTTP/1.1\r\n\r\n", 405, "proxy"),
    ],
    ids=["TLS", "length", "headers", "claimed body", "sent body", "chunked body", "CONNECT"],
)
def test_a_refusal_reaches_the_client_after_earlier_answers(wire, data, status, says):
    connection, stream = wire
    connection.sendall(LIVE + data)
    assert read(stream) == (200, None)
    got, message = read(stream)
    assert got == status and says in message
    assert stream.read() == b""


def test_stopping_finishes_requests_in_flight(repo, serve, tmp_path):
    repo.gated()
    client, gate = serve(), Gate(tmp_path / "gate")
    answers = [gate.enter(client, protocol="http"), background(client.infer, "gated", Gate.OPEN)]
    until(lambda: client.server.queued("gated"))
    stopped = background(client.server.stop, 60)
    until(lambda: not client.is_ready("/v2/health/live"))
    gate.open()
    assert [answer.result()["Y"][0, 1] for answer in answers] == [1, 2]
    stopped.result()


def test_a_head_that_comes_again_brings_its_own_body(wire):
    connection, stream = wire
    packed = gzip.compress(body_of([7]))
    for value in (1, 2, 3):
        connection.sendall(post(body_of([value])))
        assert read(stream) == (200, [value])
        connection.sendall(post(packed, b"Content-Encoding: gzip\r\n"))
        assert read(stream) == (200, [7])
    connection.sendall(post(body_of([4])) + post(body_of([5]))[:-3])
    assert read(stream) == (200, [4])
    connection.sendall(body_of([5])[-3:])
    assert read(stream) == (200, [5])
