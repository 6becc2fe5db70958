"""Dividing the requests that name no version among a model's versions, by their weights."""

import itertools
import random
import time
import zlib
from bisect import bisect_right
from collections.abc import Mapping

from serve_app.config.model_config import ModelConfig
from serve_app.config.route_options import RouteOptions
from serve_app.config.signature import Signature
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.messages import ONLY_IF_OPEN, Request, Respond, Response, Wrapper
from serve_app.routing.sequence_router import SequenceRouter
from serve_app.routing.served_model import Destination, ServedModel
from serve_app.routing.shadow import with_shadows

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
        weights = {str(k): weight for k, weight in sorted((options.traffic or {}).items())}
        weights = {k: v for k, v in weights.items() if k in versions} or {self.default.version: 1}
        self._bounds = list(itertools.accumulate(weights.values()))
        shadows = [(versions.get(str(k)), share) for k, share in (options.shadow or {}).items()]
        self._arms = [
            with_shadows(versions[version], [(x, share) for x, share in shadows if x and share])
            for version in weights
        ]
        self._draws = Draws()
        self._for_sequences = None
        if any(arm.model.config.HasField("sequence_batching") for arm in self._arms):
            router = SequenceRouter(list(map(_Named, self._arms)), self._home_of_sequence)
            self._for_sequences = Destination(self.default, router)

    def choose(self, has_sequence_ids: bool) -> Destination:
        """The version for one request. That of a sequence is known only once it has answered."""
        if self._for_sequences is not None and has_sequence_ids:
            return self._for_sequences
        return self._arms[self._index(self._draws.take())]

    def _index(self, chance: float) -> int:
        return bisect_right(self._bounds, chance * self._bounds[-1])

    def _home_of_sequence(self, request: Request) -> int:
        """A sequence starts on the version that its id picks, the same in every ingress."""
        if not request.correlation_id:  # An iterative model gives it one.
            return self._index(self._draws.take())
        return self._index(zlib.crc32(repr(request.correlation_id).encode()) / 2**32)


class _Named(Wrapper):
    """Has each response name its version."""

    def __init__(self, arm: Destination) -> None:
        self._model, self._inner = arm

    def submit(self, request: Request, respond: Respond) -> None:
        def named(response: Response) -> None:
            response.answered_by = self._model
            respond(response)

        try:
            self._model.signature.check_tensors(request)
        except RequestError:
            if request.flags & ONLY_IF_OPEN:  # A version with no weight may take other inputs.
                error = RequestError("", Code.NOT_OPEN_HERE)
            respond(Response(error=error.with_traceback(None)))
        else:
            self._inner.submit(request, named)


def check_split(options: RouteOptions, configs: Mapping[int, ModelConfig]) -> None:
    """Raise LoadError if a client could tell, by its tensors, which version it has got."""
    weighted = [version for version, weight in (options.traffic or {}).items() if weight]
    if len(weighted) < 2:
        return
    streams = {version: x.model_transaction_policy.decoupled for version, x in configs.items()}
    for other, version in itertools.permutations(sorted(weighted), 2):
        cause = Signature(configs[other]).why_unlike(Signature(configs[version]))
        if streams[version] != streams[other]:
            cause = "is decoupled" if streams[version] else "is not decoupled"
        if cause:
            cure = "give one of them the weight 0, and have its clients name it"
            raise LoadError(
                f"version {version} cannot share the traffic of version {other}, since it "
                f"{cause}; {cure}"
            )
