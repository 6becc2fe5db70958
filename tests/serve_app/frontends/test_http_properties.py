"""A stream of bytes means the same however it is cut, and whatever the server has seen before."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.requests import STREAMS
from tests.support.in_memory import Port, cut
from tests.support.properties import damaged, seeded

FRAMINGS = [
    lambda body: b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
    lambda body: b"Expect: 100-continue\r\n" + FRAMINGS[0](body),
    lambda body: b"Connection: Upgrade\r\nUpgrade: h2c\r\n" + FRAMINGS[0](body),
    lambda body: (
        b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n\r\n"
        % b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in cut(body, [2]) if part)
    ),
]
BODIES = [b"", b"abcd", b"dcba", b"\r\n\r\n", STREAMS[0], b"0\r\n\r\n", b"ab" * 35_000]
PLACES = st.lists(st.integers(0, 300) | st.integers(0, 140_000), max_size=6)


@seeded(80)
@given(
    st.lists(st.tuples(st.sampled_from(FRAMINGS), st.sampled_from(BODIES)), min_size=1, max_size=4),
    PLACES,
    st.booleans(),
)
def test_requests_arrive_whole_and_in_order(requests, places, slow):
    texts = [b"POST /a HTTP/1.1\r\n" + frame(body) for frame, body in requests]

    async def scenario():
        port = Port()
        for chunks in (texts, texts, cut(b"".join(texts), places)):
            seen, statuses = port.send(chunks, slow)
            assert [body for *_, body in seen] == [body for _, body in requests]
            assert statuses == [200] * len(requests)

    asyncio.run(scenario())


@seeded(80)
@given(st.lists(damaged(STREAMS), min_size=1, max_size=3), PLACES, st.booleans())
def test_parsed_heads_change_nothing(texts, places, slow):
    async def scenario():
        whole, port = b"".join(texts), Port()
        expected = Port().send(cut(whole, range(len(whole))))  # No head comes whole.
        for text in (*STREAMS, *texts):
            port.send([text])
        assert port.send(texts, slow) == expected
        assert port.send(cut(whole, places), slow) == expected

    asyncio.run(scenario())


def test_many_offers_to_upgrade_in_one_read_are_all_declined():
    async def scenario():
        text = b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n"
        assert Port().send([text * 700])[1] == [200] * 700

    asyncio.run(scenario())
