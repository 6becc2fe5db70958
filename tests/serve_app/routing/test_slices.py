import asyncio

import numpy as np
import pytest

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.routing.slices import InSlices
from tests.support.links import eventually


class Lengths:
    """Gives each text's length, in the order of arrival, as if a row took 10 ms."""

    def __init__(self):
        self.rows = []

    def submit(self, request, respond):
        texts = request.inputs["text"]
        self.rows.append(len(texts))
        answer = Response({"n": np.int32([[len(x)] for x in texts.flat])})
        answer.timing = (0, 0, 0.01 * len(texts), 0, "")
        is_bad = b"bad" in texts
        asyncio.get_running_loop().call_soon(
            respond, failure("bad", Code.INVALID_ARG) if is_bad else answer
        )


def send(servable, texts):
    request, responses = Request({"text": np.array(texts, object)[:, None]}), []
    servable.submit(request, responses.append)
    return request, responses


@pytest.mark.parametrize("ending", ["whole", "cancelled", "failed"])
def test_a_small_request_gets_its_turn_and_a_large_one_can_end_early(ending):
    async def scenario():
        model, lengths = Lengths(), np.random.default_rng(0).integers(1, 50, 2048).tolist()
        slices, texts = InSlices(model), [b"a" * length for length in lengths]
        request, large = send(slices, texts + [b"bad"] * (ending == "failed"))
        while len(model.rows) < 3:
            await asyncio.sleep(0)
        _, small = send(slices, [b"ab"])
        if ending == "cancelled":
            request.cancel()
        await eventually(lambda: large and small)
        await slices.drained()
        assert model.rows[:4] == [32, 25, 25, 1]
        if ending == "whole":
            assert large[0].outputs["n"].ravel().tolist() == lengths
            assert large[0].timing[2] == pytest.approx(20.48)
        elif ending == "cancelled":
            assert large[0].error.code == Code.CANCELLED and len(model.rows) == 4
        else:
            assert str(large[0].error) == "bad" and not large[0].outputs

    asyncio.run(scenario())
