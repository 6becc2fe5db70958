"""What the page shows. Fields are picked one by one, so that no secret can come along."""

import re
from collections import Counter, defaultdict
from typing import Any
from weakref import WeakKeyDictionary

from serve_app.control.catalog import UNLOADED
from serve_app.core.version import __version__
from serve_app.frontends.status.curl import CurlTarget, command
from serve_app.protocol.metadata import tensor_metadata
from serve_app.routing.data_plane import DataPlane, ServedModel
from serve_app.routing.management import IndexEntry, TelemetrySnapshot
from serve_app.telemetry.counts import Values, by_label, by_model

_FOLDERS = re.compile(r"""(?<![^\s'"(\[=,])(?:\w+:/)?(?:/[^\s/'"]+)+/""")
_MAX_REASON_CHARACTERS = 2000


class Reporter:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        # Requests share this loop, so what does not change is not worked out every second.
        self._descriptions: WeakKeyDictionary[ServedModel, tuple[object, dict[str, Any]]]
        self._descriptions = WeakKeyDictionary()

    def report(self, snapshot: TelemetrySnapshot, target: CurlTarget) -> dict[str, Any]:
        """The JSON that the page polls. Its counters are totals; the page works out the rates."""
        models = self._plane.models
        totals = by_model([*snapshot.counters.values(), *snapshot.gauges.values()])
        nodes: defaultdict[object, Counter[str]] = defaultdict(Counter)
        for replica in snapshot.replicas:
            nodes[replica.key.id, replica.key.version][replica.node] += 1
        namespaces = Counter(id.name for id in {model.id for model in models})
        versions = Counter(model.id for model in models)
        entries = []
        for model in models:
            key = (model.id, int(model.version))
            entries.append(
                self._description(model, target, namespaces[model.name] > 1, versions[model.id] > 1)
                | _state(model, nodes[key].total())
                | {"nodes": sorted(nodes[key].items()), "totals": _totals(totals.get(key, {}))}
            )
        served = {(model.name, int(model.version)) for model in models}
        for row in snapshot.rows:
            # A row has no namespace, so one that failed may share its name with one that serves.
            if row.state != "READY" and (row.reason or (row.name, row.version) not in served):
                entries.append(_unserved(row))
        return {
            "version": __version__,
            "ready": self._plane.ready,
            "ingresses": len(snapshot.ingresses),
            "nodes": len({*snapshot.ingresses, *(each.node for each in snapshot.replicas)}),
            "models": sorted(entries, key=lambda entry: entry["name"]),
        }

    def _description(
        self, model: ServedModel, target: CurlTarget, ambiguous: bool, with_version: bool
    ) -> dict[str, Any]:
        given = (target, ambiguous, with_version)
        known = self._descriptions.get(model)
        if known is None or known[0] != given:
            known = self._descriptions[model] = (given, self._describe(model, *given))
        return known[1]

    def _describe(
        self, model: ServedModel, target: CurlTarget, ambiguous: bool, with_version: bool
    ) -> dict[str, Any]:
        settings, config = self._plane.settings, model.config
        no_curl, repository = "", None
        if not settings.allow_http:
            no_curl = "This server takes gRPC only."
        elif ambiguous:
            no_curl = "Several repositories have a model of this name, so no client can call it."
        if ambiguous and model.id.namespace in settings.model_repository:
            repository = settings.model_repository.index(model.id.namespace) + 1  # Not its path.
        return {
            "name": model.name,
            "version": model.version,
            "repository": repository,
            "backend": config.backend or config.platform,
            "inputs": list(map(tensor_metadata, model.signature.inputs.values())),
            "outputs": list(map(tensor_metadata, model.signature.outputs.values())),
            "steps": [
                {
                    "model": step.model_name,
                    "takes": sorted(set(step.input_map.values())),
                    "gives": sorted(step.output_map.values()),
                }
                for step in config.ensemble_scheduling.step
            ],
            "curl": "" if no_curl else command(model, target, with_version),
            "note": no_curl or target.note,
        }


def _state(model: ServedModel, replicas: int) -> dict[str, str]:
    is_ensemble = model.config.platform == "ensemble"
    if not model.ready:
        reason = "One of its steps is not ready." if is_ensemble else "No replica takes requests."
        return {"state": "unready", "reason": reason}
    if replicas or is_ensemble:
        return {"state": "ready", "reason": ""}
    return {"state": "scaled to zero", "reason": "The next request starts a replica."}


def _unserved(row: IndexEntry) -> dict[str, Any]:
    state, reason = row.state.lower(), row.reason
    if row.state == "UNAVAILABLE":
        state, reason = ("unloaded", "") if reason == UNLOADED else ("failed", reason)
    # The page needs no secret to be read, so it also cuts URLs and the paths of other nodes.
    reason = _FOLDERS.sub(".../", reason[:_MAX_REASON_CHARACTERS])
    version = "" if row.version is None else str(row.version)
    return {"name": row.name, "version": version, "state": state, "reason": reason}


def _totals(values: Values) -> dict[str, float]:
    batches = by_label(values, "batches")
    return {
        "succeeded": values.get("success", 0),
        "failed": sum(by_label(values, "failed").values()),
        "seconds": values.get("success_s", 0),
        "queued": values.get("queue", 0),
        "batches": sum(batches.values()),
        "rows": sum(float(size) * count for size, count in batches.items()),
        "pending": values.get("pending", 0),
    }
