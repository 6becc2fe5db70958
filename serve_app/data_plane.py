"""The models being served. Every frontend finds a model here and submits to it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from serve_app.errors import Code, RequestError, quote
from serve_app.messages import Request, Respond, Response, Servable
from serve_app.repository.config import ModelConfig
from serve_app.scheduling.ordering import InOrder
from serve_app.settings import Settings
from serve_app.signature import Signature


def cycle_error(labels: Sequence[str]) -> RequestError:
    return RequestError(
        f"the models call one another in a cycle: {' -> '.join([*labels, labels[0]])}"
    )


class Model:
    """One loaded version of a model."""

    def __init__(
        self, config: ModelConfig, version: int, labels: dict[str, list[str]], servable: Servable
    ) -> None:
        self.name: str = config.name
        self.version = str(version)
        self.label = f"{self.name}:{version}"
        """What stands for it among a request's callers."""
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.config = config
        self.labels = labels
        self.signature = Signature(config)
        # A sequence model's replica has one instance, whose batches finish in order anyway.
        ordered = config.dynamic_batching.preserve_ordering
        self._servable = InOrder(servable) if ordered else servable

    @property
    def ready(self) -> bool:
        return self._servable.ready

    async def probe(self) -> bool:
        return self.ready and await self._servable.probe()

    def submit(self, request: Request, respond: Respond) -> None:
        try:
            if self.label in request.callers:
                raise cycle_error(request.callers[request.callers.index(self.label) :])
            self.signature.prepare(request)
        except RequestError as error:
            respond(Response(error=error.with_traceback(None)))
            return
        if self.signature.reshaped_outputs:
            respond = partial(self._restore_shapes, respond)
        self._servable.submit(request, respond)

    def _restore_shapes(self, respond: Respond, response: Response) -> None:
        try:
            self.signature.restore(response.outputs)
        except RequestError as error:
            response.outputs, response.error = {}, error.with_traceback(None)
        respond(response)


class DataPlane:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stopping = False
        self._models: dict[str, dict[str, Model]] = {}
        self._failed: frozenset[str] = frozenset()

    def update(self, models: Iterable[Model], failed: Iterable[str] = ()) -> None:
        """Replace the set of models. `failed` names those with a version that did not load."""
        table: dict[str, dict[str, Model]] = {}
        for model in sorted(models, key=lambda model: int(model.version)):
            table.setdefault(model.name, {})[model.version] = model
        self._models, self._failed = table, frozenset(failed)

    @property
    def ready(self) -> bool:
        return not self.stopping and not (self.settings.strict_readiness and self.unready())

    def unready(self) -> frozenset[str]:
        models = (model for versions in self._models.values() for model in versions.values())
        return self._failed | {model.name for model in models if not model.ready}

    async def is_ready(self, name: str, version: str = "") -> bool:
        try:
            return not self.stopping and await self.find(name, version).probe()
        except RequestError:
            return False

    def versions(self, name: str) -> Mapping[str, Model]:
        """A model's loaded versions, lowest first."""
        versions = self._models.get(name)
        if versions is None:
            why = "failed to load; see the server's log" if name in self._failed else "is unknown"
            raise RequestError(f"model {quote(name)} {why}", Code.NOT_FOUND)
        return versions

    def find(self, name: str, version: str = "") -> Model:
        """The named version of a model, or its highest."""
        versions = self.versions(name)
        if not version:
            return next(reversed(self._models[name].values()))
        model = versions.get(version.lstrip("0") or "0")
        if model is not None:
            return model
        if not (version.isascii() and version.isdigit()):
            raise RequestError(f"a model's version is a whole number, not {quote(version)}")
        raise RequestError(
            f"model {name!r} has no version {quote(version)} loaded; it has {list(versions)}",
            Code.NOT_FOUND,
        )
