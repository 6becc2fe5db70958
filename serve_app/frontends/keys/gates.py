"""What stands before each protocol's API when there are keys."""

import math
from typing import Any, cast

from serve_app.config.access_rules import Category
from serve_app.core.errors import RequestError
from serve_app.frontends.amd import AmdGrpcApi, AmdHttpApi
from serve_app.frontends.grpc.call import Call, Method
from serve_app.frontends.grpc.stream import InferStream
from serve_app.frontends.http.exchange import Exchange, fail
from serve_app.frontends.keys.key_store import NO_KEY, WRONG_KEY, KeyHolder, KeyStore
from serve_app.frontends.keys.scoped_plane import OpenPlane, ScopedPlane
from serve_app.protocol.grpc_framing import CallError, Status
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.registry import RegionRegistry

_STREAM = b"/inference.GRPCInferenceService/ModelStreamInfer"


class _Gate:
    """Has a front end for each key. Only an admin's reaches the regions of shared memory."""

    def __init__(
        self, kind: Any, plane: DataPlane, registry: RegionRegistry, keys: KeyStore
    ) -> None:
        self._kind, self._plane, self._registry, self._keys = kind, plane, registry, keys
        self._open = kind(cast(DataPlane, OpenPlane(plane)), RegionRegistry())
        self._apis: dict[tuple[KeyHolder, bool], tuple[Any, ScopedPlane]] = {}

    def _api_of(self, holder: KeyHolder, category: Category | None) -> Any:
        """Raises RequestError."""
        found = self._apis.get((holder, holder.key.admin))
        if found is None:
            scoped = ScopedPlane(self._plane, holder)
            registry = self._registry if holder.key.admin else RegionRegistry()
            found = self._apis[holder, holder.key.admin] = (self._kind(scoped, registry), scoped)
        api, scoped = found
        if category is Category.SHARED_MEMORY:
            scoped.require_admin()
        return api


class HttpGate(_Gate):
    def __init__(self, plane: DataPlane, registry: RegionRegistry, keys: KeyStore) -> None:
        super().__init__(AmdHttpApi, plane, registry, keys)
        self.access = self._open.access

    def handle(self, exchange: Exchange) -> None:
        category = self._open.category_of(exchange.target)
        if category is Category.HEALTH:
            self._open.handle(exchange)
            return
        header = exchange.headers.get(b"authorization")
        holder = self._keys.find(header)
        if holder is None:
            exchange.fail(401, WRONG_KEY if header else NO_KEY, b"WWW-Authenticate: Bearer\r\n")
        elif wait_s := holder.admit():
            exchange.fail(
                429, holder.too_many, b"Retry-After: %d\r\n" % math.ceil(min(wait_s, 1e9))
            )
        else:
            try:
                api = self._api_of(holder, category)
            except RequestError as error:
                fail(exchange, error)
            else:
                api.handle(exchange)


class _KeyedStream(InferStream):
    def _find_model(self, entry: Any, message: Any) -> ServedModel:
        model = super()._find_model(entry, message)
        if not entry.is_admitted:  # A large message is read a second time.
            entry.is_admitted, entry.model = True, None
            cast(ScopedPlane, self._plane).admit_on_stream()
            entry.model = model
        return model


class _KeyedGrpcApi(AmdGrpcApi):
    stream_class = _KeyedStream


class GrpcGate(_Gate):
    def __init__(self, plane: DataPlane, registry: RegionRegistry, keys: KeyStore) -> None:
        super().__init__(_KeyedGrpcApi, plane, registry, keys)

    def find_method(self, call: Call, path: bytes) -> Method:
        api, category = self._open, self._open.categories.get(path)
        if category is not Category.HEALTH:
            header = call.header(b"authorization")
            holder = self._keys.find(header)
            if holder is None:
                raise CallError(Status.UNAUTHENTICATED, WRONG_KEY if header else NO_KEY)
            if path != _STREAM and (wait_s := holder.admit()):
                cause = f"{holder.too_many}; retry after {wait_s:.3f} s"
                raise CallError(Status.RESOURCE_EXHAUSTED, cause)
            try:
                api = self._api_of(holder, category)
            except RequestError as error:
                raise CallError(Status.PERMISSION_DENIED, str(error)) from None
        method: Method = api.find_method(call, path)
        return method

    def end_streams(self) -> None:
        for api in (self._open, *(api for api, _ in self._apis.values())):
            api.end_streams()
