"""The models being served. Every frontend finds a model here and submits to it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic

from serve_app import log
from serve_app.control.orders import Control
from serve_app.errors import Code, RequestError, quote
from serve_app.messages import Request, Respond, Response, Servable
from serve_app.repository.config import ModelConfig
from serve_app.repository.model_id import ModelId
from serve_app.scheduling.cache import Cached, ResponseCache, is_cached
from serve_app.scheduling.ordering import InOrder
from serve_app.settings import Settings
from serve_app.signature import Signature
from serve_app.telemetry.live import Live
from serve_app.telemetry.operations import Operations
from serve_app.telemetry.recorder import Meter, Recorder
from serve_app.telemetry.tracing import Tracer

Submit = Callable[[Request, Respond], None]


def cycle_error(labels: Sequence[str]) -> RequestError:
    return RequestError(
        f"the models call one another in a cycle: {' -> '.join([*labels, labels[0]])}"
    )


class Model:
    """One loaded version of a model."""

    def __init__(
        self,
        plane: "DataPlane",
        id: ModelId,
        version: int,
        config: ModelConfig,
        labels: dict[str, list[str]],
        servable: Servable,
    ) -> None:
        self.id = id
        self.name = id.name
        self.version = str(version)
        self.label = id.label(version)
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.config = config
        self.labels = labels
        self.signature = Signature(config)
        self.servable = servable
        self.tracer = plane.tracer
        self._meter = Meter(plane.recorder, id, version, config)
        self.cached = Cached(plane.cache, self._meter, servable) if is_cached(config) else None
        # A sequence model's replica has one instance, whose batches finish in order anyway.
        ordered, inner = config.dynamic_batching.preserve_ordering, self.cached or servable
        self._submit = (InOrder(inner) if ordered else inner).submit

    @property
    def ready(self) -> bool:
        return self.servable.ready

    async def probe(self) -> bool:
        return self.ready and await self.servable.probe()

    def submit(self, request: Request, respond: Respond, via: Submit | None = None) -> None:
        """`via` stands in for the servable."""
        try:
            if self.label in request.callers:
                raise cycle_error(request.callers[request.callers.index(self.label) :])
            self.signature.prepare(request)
        except RequestError as error:
            respond(Response(error=error.with_traceback(None)))
            return
        if request.trace:
            respond = self.tracer.begin(self.name, self.version, request, respond)
        rows = request.rows if self.signature.max_batch_size else 1
        if self.decoupled:
            respond = self._meter.for_stream(respond, rows, monotonic())
        else:
            respond = partial(self._meter.finished, respond, rows, monotonic())
        if self.signature.reshaped_outputs:
            respond = partial(self._restore_shapes, respond)
        (via or self._submit)(request, respond)

    def _restore_shapes(self, respond: Respond, response: Response) -> None:
        try:
            self.signature.restore(response.outputs)
        except RequestError as error:
            response.outputs, response.error = {}, error.with_traceback(None)
        respond(response)


class DataPlane:
    def __init__(
        self, settings: Settings, control: Control, operations: Operations, recorder: Recorder
    ) -> None:
        self.settings = settings
        self.control = control
        self.operations = operations
        self.recorder = recorder
        self.tracer = Tracer(Live(settings))
        self.cache = ResponseCache(lambda: self.settings.cache.size)
        self.leaving = False
        """Load balancers are to send no more, though requests are still served."""
        self.stopping = False
        self.models: list[Model] = []
        self._models: dict[str, dict[str, dict[str, Model]]] = {}  # By name, namespace and version.
        self._failed: frozenset[str] = frozenset()

    def update(self, models: Iterable[Model], failed: Iterable[str] = ()) -> None:
        """Replace the set of models. `failed` names those that the server is unready without."""
        table: dict[str, dict[str, dict[str, Model]]] = {}
        self.models = sorted(models, key=lambda model: (model.id, int(model.version)))
        for model in self.models:
            table.setdefault(model.name, {}).setdefault(model.id.namespace, {})[model.version] = (
                model
            )
        self._models, self._failed = table, frozenset(failed)
        self.cache.keep_only({model.cached for model in self.models if model.cached})

    def adopt(self, live: Live) -> None:
        self.tracer.adopt(live)
        log.configure(live.settings, live.log)

    @property
    def ready(self) -> bool:
        return not self.stopping and not (self.settings.strict_readiness and self.unready())

    def unready(self) -> frozenset[str]:
        return self._failed | {model.name for model in self.models if not model.ready}

    async def is_ready(self, name: str, version: str = "", near: str = "") -> bool:
        try:
            return not self.stopping and await self.find(name, version, near).probe()
        except RequestError:
            return False

    def versions(self, name: str, near: str = "") -> dict[str, Model]:
        """A model's loaded versions, lowest first. One in the namespace `near` is preferred."""
        homes = self._models.get(name)
        if homes is None:
            failed = name in self._failed
            why = "failed to load; see the server's log" if failed else "is unknown, or not loaded"
            raise RequestError(f"model {quote(name)} {why}", Code.NOT_FOUND)
        if near in homes:
            return homes[near]
        if len(homes) > 1:
            raise RequestError(f"{len(homes)} repositories each have a model {quote(name)}")
        return next(iter(homes.values()))

    def find(self, name: str, version: str = "", near: str = "") -> Model:
        """The named version of a model, or its highest."""
        versions = self.versions(name, near)
        if not version:
            return next(reversed(versions.values()))
        model = versions.get(version.lstrip("0") or "0")
        if model is not None:
            return model
        if not (version.isascii() and version.isdigit()):
            raise RequestError(f"a model's version is a whole number, not {quote(version)}")
        raise RequestError(
            f"model {name!r} has no version {quote(version)} loaded; it has {list(versions)}",
            Code.NOT_FOUND,
        )
