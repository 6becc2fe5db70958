import itertools
import random
from types import SimpleNamespace
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from serve_app.links.frame_socket import SECRET_BYTES, FrameSocket
from tests.support.properties import seeded

SIZES = st.sampled_from([0, 1, 7, 8, 4080, 4088, 2**16 - 16, 2**16 - 8, 2**16, 200_000])


def connected(reader, written):
    socket = FrameSocket(lambda *_: reader)
    socket.connection_made(Mock(is_closing=bool, writelines=written.extend, write=written.append))
    socket.send_secret(bytes(SECRET_BYTES))
    return socket


@seeded(100)
@given(
    st.lists(st.tuples(SIZES, st.lists(SIZES, max_size=3)), min_size=1, max_size=5),
    st.lists(st.sampled_from([1, 3, 8, 5000, 2**20]), max_size=6),
)
def test_frames_arrive_whole_however_the_bytes_are_cut(sizes, cuts):
    noise = random.Random(0).randbytes
    sent = [(noise(size or 1), list(map(noise, attached))) for size, attached in sizes]
    got, written = [], []
    reader = SimpleNamespace(frame_received=lambda frame, more: got.append((bytes(frame), more)))
    socket = connected(reader, written)
    for frame, attachments in sent:
        socket.write(frame, attachments)
        socket.write(b"")  # A heartbeat.
    data, reads = memoryview(b"".join(written)), itertools.cycle([*cuts, 30_000])
    while data:
        room = socket.get_buffer(-1)
        count = min(len(room), len(data), next(reads))
        room[:count], data = data[:count], data[count:]
        socket.buffer_updated(count)
    assert got == sent
