"""Dividing the requests that name no version among a model's versions, by their weights."""

import itertools
import random
import time
import zlib
from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Any

from serve_app.config.route_options import RouteOptions
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import ONLY_IF_OPEN, SEQUENCE_START, Request, Respond, Response
from serve_app.routing.served_model import ServedModel
from serve_app.routing.shadow import Mirror

_RUNS_A_SECOND, _LONGEST_RUN, _RATE_PERIOD_S = 200, 32, 0.5
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Draws:
    """A number from 0 to 1 for each request, which picks its version.

    Steps of the golden ratio spread evenly, so even a few hundred requests divide by the weights.
    Under load, a run of requests gets the same number. They then make one batch, where a version
    with a small weight would else run once for each of its requests.

    It has no lock. Threads that race only make a run a little longer or shorter.
    """

    def __init__(self) -> None:
        self._draw = random.SystemRandom().random()  # Not the shared generator, which models seed.
        self._run, self._left_in_run = 1, 0
        self._counting_since, self._count = time.monotonic(), 0

    def take(self) -> float:
        if self._left_in_run <= 0:
            self._start_run()
        self._left_in_run -= 1
        return self._draw

    def _start_run(self) -> None:
        now = time.monotonic()
        if (passed_s := now - self._counting_since) >= _RATE_PERIOD_S:
            self._run = max(1, min(_LONGEST_RUN, int(self._count / passed_s / _RUNS_A_SECOND)))
            self._counting_since, self._count = now, 0
        self._count += self._run
        self._left_in_run = self._run
        self._draw = (self._draw + _GOLDEN_RATIO) % 1


class TrafficSplit:
    def __init__(self, versions: Mapping[str, ServedModel], options: RouteOptions) -> None:
        self.default = versions[str(options.default_version(map(int, versions)))]
        weights = {str(number): weight for number, weight in (options.traffic or {}).items()}
        weights = {k: v for k, v in weights.items() if k in versions} or {self.default.version: 1}
        self._models = [versions[version] for version in weights]
        self._bounds = list(itertools.accumulate(weights.values()))
        shadows = [(versions.get(str(k)), share) for k, share in (options.shadow or {}).items()]
        mirror = Mirror([(model, share) for model, share in shadows if model and share])
        self._mirrored = [mirror.before(model) for model in self._models]
        self._draws = Draws()
        self._is_stateful = any(x.config.HasField("sequence_batching") for x in self._models)

    def choose(self) -> ServedModel:
        """The version for one request. That of a sequence is known only once it has answered."""
        if self._is_stateful:
            stand_in = self.default.with_submit(lambda *given: self._in_sequence(stand_in, *given))
            return stand_in
        return self._mirrored[self._index(self._draws.take())]

    def _index(self, chance: float) -> int:
        return bisect_right(self._bounds, chance * self._bounds[-1])

    def _in_sequence(self, stand_in: ServedModel, request: Request, respond: Respond) -> None:
        """A sequence starts on the version that its id picks, which is the same in every ingress.

        The weights may have changed since. So a later request also tries the other versions.
        """
        first = self._index(zlib.crc32(repr(request.correlation_id).encode()) / 2**32)
        order = [self._mirrored[first]]
        if request.correlation_id and not request.flags & SEQUENCE_START:
            order += [model for index, model in enumerate(self._mirrored) if index != first]
        self._offer(order, stand_in, dict(request.inputs), request.outputs, request, respond)

    def _offer(
        self,
        order: list[ServedModel],
        stand_in: ServedModel,
        inputs: dict[str, Any],
        outputs: tuple[str, ...],
        request: Request,
        respond: Respond,
    ) -> None:
        model, *rest = order
        stand_in.version, stand_in.labels = model.version, model.labels
        request.inputs, request.outputs = dict(inputs), outputs  # A version may reshape them.
        request.flags = request.flags | ONLY_IF_OPEN if rest else request.flags & ~ONLY_IF_OPEN
        offer_to_rest = partial(self._offer, rest, stand_in, inputs, outputs, request, respond)

        def answered(response: Response) -> None:
            if rest and response.error is not None and response.error.code == Code.NOT_OPEN_HERE:
                offer_to_rest()
            else:
                respond(response)

        try:
            for name, tensor in inputs.items():
                model.signature.check_tensor(name, tensor)
        except RequestError as error:
            respond(Response(error=error.with_traceback(None)))
            return
        model.submit(request, answered)
