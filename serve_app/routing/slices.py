"""A large request to a model whose rows are independent goes in slices, one after another.

So other clients' requests get their turn between two slices, and a cancellation ends the work.
"""

import numpy as np
from msgspec.structs import replace

from serve_app.config.model_config import ModelConfig, runs_on
from serve_app.core.awaiting import responses_to
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Respond, Response, Servable, Wrapper, cancellation
from serve_app.core.tasks import Notifier, spawn
from serve_app.core.tensors import Array, Tensor, read, read_all

_FIRST_ROWS, _FEWEST_ROWS = 32, 8
_SLICE_S = 0.25
"""How long a slice should take. Each one's time sets the size of the next."""


def takes_slices(config: ModelConfig) -> bool:
    """Hugging Face's encoders are checked at their load to give each row its own answer."""
    return runs_on(config) == "huggingface" and config.max_batch_size > _FIRST_ROWS


class InSlices(Wrapper):
    def __init__(self, inner: Servable) -> None:
        self._inner = inner
        self._current: dict[Request, Request | None] = {}
        """Each request that is under way, with its slice that is out."""
        self._changed = Notifier()

    def sees_gpu(self, gpu: str) -> bool:
        return False  # The slices' outputs are joined here.

    async def drained(self) -> None:
        await self._changed.wait_until(lambda: not self._current)

    def submit(self, request: Request, respond: Respond) -> None:
        if request.rows <= _FIRST_ROWS or request.cuda_outputs is not None:
            self._inner.submit(request, respond)
        else:
            request.holder, self._current[request] = self, None
            spawn(self._answer(request, respond))

    def cancel(self, request: Request) -> None:
        if (part := self._current.get(request)) is not None:
            part.cancel()

    def acknowledge(self, request: Request) -> None:
        pass

    async def _answer(self, request: Request, respond: Respond) -> None:
        try:
            response = await self._run_slices(request)
        except Exception as error:
            response = Response(error=for_client(error))
        del self._current[request]
        self._changed.notify()
        respond(response)

    async def _run_slices(self, request: Request) -> Response:
        inputs = {name: read(x) for name, x in (await read_all(request.inputs)).items()}
        order = _longest_first(inputs)
        done, rows, parts = 0, _FIRST_ROWS, []
        while done < len(order):
            chosen = order[done : done + rows]
            response = await self._run(request, {name: x[chosen] for name, x in inputs.items()})
            if response.error is not None:
                return response
            parts.append(response)
            done += len(chosen)
            took_s = sum(response.timing[1:4]) if response.timing else _SLICE_S
            rows = max(_FEWEST_ROWS, min(4 * rows, int(rows * _SLICE_S / max(took_s, 1e-6))))
        return _joined(parts, np.argsort(order))

    async def _run(self, request: Request, inputs: dict[str, Tensor]) -> Response:
        if request.cancelled:
            return cancellation()
        part = replace(request, inputs=inputs, holder=None, by_reference=False, keep_on_gpu=False)
        self._current[request] = part
        (response,) = [each async for each in responses_to(part, self._inner)]
        return response


def _longest_first(inputs: dict[str, Array]) -> Array:
    """The order of the rows in which a slice needs little padding."""
    lengths = np.zeros(len(next(iter(inputs.values()))), np.int64)
    for array in inputs.values():
        if array.dtype.hasobject:
            lengths += [sum(map(len, row)) for row in array]
    return np.argsort(-lengths, kind="stable")


def _joined(parts: list[Response], order: Array) -> Response:
    whole = Response()
    for name in parts[0].outputs:
        whole.outputs[name] = np.concatenate([read(part.outputs[name]) for part in parts])[order]
    if timings := [part.timing for part in parts if part.timing]:
        queue_s, input_s, infer_s, output_s = np.sum([each[:4] for each in timings], 0).tolist()
        whole.timing = (queue_s, input_s, infer_s, output_s, timings[0][4])
    return whole
