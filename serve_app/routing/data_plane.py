"""The models being served. Every frontend finds a model here and submits to it."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from time import monotonic, time
from typing import Protocol, runtime_checkable

from serve_app.config.live_settings import LiveSettings
from serve_app.config.model_config import ModelConfig, is_cached
from serve_app.config.route_options import RouteOptions
from serve_app.config.settings import Settings
from serve_app.config.signature import Signature
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.messages import Request, Respond, Response, Servable
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import Notifier
from serve_app.routing.cache import CachedModel, ResponseCache
from serve_app.routing.management import ModelControl, Monitoring
from serve_app.routing.ordering import InOrder
from serve_app.telemetry.recorder import Recorder, RequestCounter, SummarizingCounter
from serve_app.telemetry.tracing import Tracer

Submit = Callable[[Request, Respond], None]
_ByNameNamespaceAndVersion = dict[str, dict[str, dict[str, "ServedModel"]]]


def cycle_error(labels: Sequence[str]) -> RequestError:
    path = " -> ".join([*labels, labels[0]])
    return RequestError(f"the models call one another in a cycle: {path}")


@runtime_checkable
class _Placed(Protocol):
    def sees_gpu(self, gpu: str) -> bool: ...


class ServedModel:
    """One loaded version of a model."""

    def __init__(
        self,
        plane: "DataPlane",
        id: ModelId,
        version: int,
        config: ModelConfig,
        labels: dict[str, list[str]],
        servable: Servable,
        load_s: float = 0,
        options: RouteOptions | None = None,
    ) -> None:
        self.id = id
        self.name = id.name
        self.version = str(version)
        self.label = id.label(version)
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.config = config
        self.load_s = load_s
        self.options = options
        self.created = int(time())
        self.labels = labels
        self.signature = Signature(config)
        self.servable = servable
        self.tracer = plane.tracer
        self._is_in_this_process = plane.runs_models
        counter = SummarizingCounter if plane.settings.metrics.summary_latencies else RequestCounter
        self._counter = counter(plane.recorder, id, version, config)
        self.note_refusal = self._counter.refused
        self.cached = (
            CachedModel(plane.cache, self._counter, servable) if is_cached(config) else None
        )
        # A sequence model's replica has one instance, whose batches finish in order anyway.
        ordered, inner = config.dynamic_batching.preserve_ordering, self.cached or servable
        self._submit = (InOrder(inner) if ordered else inner).submit

    @property
    def ready(self) -> bool:
        return self.servable.ready

    async def probe(self) -> bool:
        return self.ready and await self.servable.probe()

    @contextlib.contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """For decoding a request. A small one's path has a plain `try`, which costs nothing."""
        try:
            yield
        except RequestError as error:
            self.note_refusal(error)
            raise

    def sees_gpu(self, gpu: str) -> bool:
        """Whether every process that may run a request sees this GPU of this node, by its UUID."""
        servable = self.servable
        return self._is_in_this_process or (
            isinstance(servable, _Placed) and servable.sees_gpu(gpu)
        )

    def submit(self, request: Request, respond: Respond, via: Submit | None = None) -> None:
        """Check, trace and count a request, and pass it to the servable, or to `via` if given."""
        try:
            if self.label in request.callers:
                raise cycle_error(request.callers[request.callers.index(self.label) :])
            rows = self.signature.prepare(request)
        except RequestError as error:
            self.note_refusal(error)
            respond(Response(error=error.with_traceback(None)))
            return
        if request.trace:
            respond = self.tracer.begin(self.name, self.version, request, respond)
        if self.decoupled:
            respond = self._counter.for_stream(respond, rows, monotonic())
        else:
            respond = partial(self._counter.finished, respond, rows, monotonic())
        if self.signature.reshaped_outputs:
            respond = partial(self._restore_shapes, respond)
        (via or self._submit)(request, respond)

    def _restore_shapes(self, respond: Respond, response: Response) -> None:
        try:
            self.signature.restore(response.outputs)
        except RequestError as error:
            response.outputs, response.error = {}, error.with_traceback(None)
        respond(response)


def _order(model: ServedModel) -> tuple[ModelId, int]:
    return model.id, int(model.version)


class DataPlane:
    """Finds served models by name and version, and knows whether the server is ready."""

    runs_models = False
    """Whether all the models run in this process."""

    def __init__(
        self, settings: Settings, control: ModelControl, monitoring: Monitoring, recorder: Recorder
    ) -> None:
        self.settings = settings
        self.control = control
        self.control_order = asyncio.Lock()
        """Held while the body of a load or unload is parsed, so that no later call passes it."""
        self.monitoring = monitoring
        self.recorder = recorder
        self.tracer = Tracer(LiveSettings(settings), lambda records: monitoring.save_trace(records))
        self.cache = ResponseCache(lambda: self.settings.cache.size)
        self.draining = False
        """`/-/healthz` fails, so that load balancers send no more, but requests are served."""
        self.stopping = False
        self.changed = Notifier()
        """Notified when the set of models changes, or the readiness of one or of the server."""
        self._all: set[ServedModel] = set()
        self._sorted: list[ServedModel] | None = None
        self._models: _ByNameNamespaceAndVersion = {}
        self._highest: dict[str, ServedModel] = {}  # Of the names that only one namespace has.
        self._failed: frozenset[str] = frozenset()
        self.failed_loads: Collection[str] = ()
        """The names of the models that do not serve because their last load failed."""

    @property
    def models(self) -> list[ServedModel]:
        if self._sorted is None:
            self._sorted = sorted(self._all, key=_order)
        return self._sorted

    def has(self, name: str) -> bool:
        return name in self._models

    def update(
        self,
        added: Collection[ServedModel],
        failed: Iterable[str] = (),
        removed: Collection[ServedModel] = (),
    ) -> None:
        """Add and remove models. `failed` names all those that the server is unready without."""
        self._all.difference_update(removed)
        self._all.update(added)
        by_name: dict[str, set[ServedModel]] = {model.name: set() for model in (*added, *removed)}
        for model in added:
            by_name[model.name].add(model)
        for name, models in by_name.items():
            before = (each for it in self._models.pop(name, {}).values() for each in it.values())
            self._index(name, models | self._all.intersection(before))
        self._sorted, self._failed = None, frozenset(failed)
        self.cache.add_owners(model.cached for model in added if model.cached)
        self.cache.remove_owners({model.cached for model in removed if model.cached})
        self.changed.notify()

    def _index(self, name: str, models: set[ServedModel]) -> None:
        self._highest.pop(name, None)
        for model in sorted(models, key=_order):
            by_namespace = self._models.setdefault(name, {})
            by_namespace.setdefault(model.id.namespace, {})[model.version] = model
        if len(self._models.get(name, ())) == 1:
            self._highest[name] = max(models, key=_order)

    def apply_settings(self, live: LiveSettings) -> None:
        self.tracer.apply_settings(live)
        live.configure_logging()

    @property
    def ready(self) -> bool:
        return not self.stopping and not (self.settings.strict_readiness and self.unready())

    def unready(self) -> frozenset[str]:
        return self._failed | {model.name for model in self._all if not model.ready}

    async def is_ready(self, name: str, version: str = "", namespace: str = "") -> bool:
        try:
            return not self.stopping and await self.find(name, version, namespace).probe()
        except RequestError:
            return False

    def versions(self, name: str, namespace: str = "") -> dict[str, ServedModel]:
        """A model's loaded versions, lowest first. A model in `namespace` is preferred."""
        by_namespace = self._models.get(name)
        if by_namespace is None:
            why = "is unknown, or not loaded"
            if name in self.failed_loads:
                why = "failed to load; the repository index and the server's log have the cause"
            raise RequestError(f"model {quote(name)} {why}", Code.NOT_FOUND)
        if namespace in by_namespace:
            return by_namespace[namespace]
        if len(by_namespace) > 1:
            raise RequestError(f"{len(by_namespace)} repositories each have a model {quote(name)}")
        return next(iter(by_namespace.values()))

    def find(self, name: str, version: str = "", namespace: str = "") -> ServedModel:
        """The named version of a model, or its highest."""
        if (model := self._highest.get(name)) is not None and version in ("", model.version):
            return model
        versions = self.versions(name, namespace)
        if not version:
            return next(reversed(versions.values()))
        model = versions.get(version.lstrip("0") or "0")
        if model is not None:
            return model
        if not (version.isascii() and version.isdigit()):
            raise RequestError(f"a model's version is a whole number, not {quote(version)}")
        message = f"model {name!r} has no version {quote(version)} loaded; it has {list(versions)}"
        raise RequestError(message, Code.NOT_FOUND)
