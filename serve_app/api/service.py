"""The server's side of the Python API, in a `Server` and in a cluster's ingress."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from serve_app.config.model_config_json import config_to_dict
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request, Respond, Response
from serve_app.core.parameters import unsigned
from serve_app.core.tensors import read
from serve_app.protocol import metadata, repository
from serve_app.protocol.classification import classify
from serve_app.protocol.statistics import model_statistics
from serve_app.repository.load_override import read_override
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel

CLASSIFICATION = "classification"
"""On the wire this is a parameter of an output. Here it is the request's, for every output."""


class InferenceService:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane

    def submit(
        self, name: str, version: str, request: Request, stream: bool, respond: Respond
    ) -> None:
        model = None
        try:
            model, servable = self._plane.route(name, version)
            if model.undescribed:
                again = partial(self.submit, name, version, request, stream, respond)
                self._plane.when_described(model, request, respond, again)
                return
            if model.decoupled and not stream:
                raise RequestError(f"model {name!r} is decoupled: use stream", Code.UNSUPPORTED)
            model.signature.check_tensors(request)
            classes = unsigned(CLASSIFICATION, request.parameters.pop(CLASSIFICATION, 0))
        except RequestError as error:
            if model is not None:
                model.note_refusal(error)
            respond(Response(error=error.with_traceback(None)))
            return
        if classes:
            respond = partial(_classified, respond, model, classes)
        if model.tracer.on:
            request.trace = model.tracer.sample(name, "")
        servable.submit(request, respond)

    async def call_method(self, method: str, *args: Any) -> Any:
        """Call one of the methods below by its name, which is all that a Serve handle needs."""
        return await getattr(self, method)(*args)

    async def is_ready(self, name: str, version: str) -> bool:
        return await self._plane.is_ready(name, version) if name else self._plane.ready

    async def metadata(self, name: str, version: str) -> dict[str, Any]:
        if name:
            return await metadata.model_metadata(self._plane, name, version)
        return metadata.server_metadata(self._plane)

    async def config(self, name: str, version: str) -> dict[str, Any]:
        return config_to_dict((await self._plane.describe(name, version)).config)

    async def statistics(self, name: str, version: str) -> list[dict[str, Any]]:
        return await model_statistics(self._plane, name, version)

    async def index(self) -> list[dict[str, str]]:
        return list(map(repository.index_entry, await self._plane.control.index(False)))

    async def load(self, name: str, parameters: dict[str, object]) -> None:
        await self._plane.control.load(name, read_override(parameters))

    async def unload(self, name: str, dependents: bool) -> None:
        await self._plane.control.unload(name, dependents)


def _classified(respond: Respond, model: ServedModel, count: int, response: Response) -> None:
    model = response.answered_by or model
    try:
        outputs = {k: classify(model, k, read(v), count) for k, v in response.outputs.items()}
    except RequestError as error:
        respond(replace(response, outputs={}, error=error.with_traceback(None)))
    else:
        respond(replace(response, outputs=outputs))
