"""What the page shows. Fields are picked one by one, so that no secret can come along."""

import heapq
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple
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
_MOST_MODELS = 200
_MOST_WORDS = 8


class _Row(NamedTuple):
    model: ServedModel | None
    entry: dict[str, Any]
    """At least its name and state."""
    totals: Values


def _chosen(rows: list[_Row], wanted: str) -> list[_Row]:
    """All of a few rows. Of many, those in trouble and then those with the most requests."""
    if len(rows) <= _MOST_MODELS:
        return rows
    for word in dict.fromkeys(wanted.lower().split()[:_MOST_WORDS]):
        rows = [row for row in rows if word in f"{row.entry['name']} {row.entry['state']}".lower()]

    def order(row: _Row) -> tuple[bool, float]:
        return row.entry["state"] not in ("failed", "unready"), -row.totals.get("success", 0)

    return heapq.nsmallest(_MOST_MODELS, rows, key=order)


class Reporter:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        # What does not change is not worked out every second.
        self._descriptions: WeakKeyDictionary[ServedModel, tuple[object, dict[str, Any]]]
        self._descriptions = WeakKeyDictionary()

    def report(
        self,
        models: list[ServedModel],
        snapshot: TelemetrySnapshot,
        target: CurlTarget,
        wanted: str,
    ) -> dict[str, Any]:
        """The JSON that the page polls. Its counters are totals; the page works out the rates.

        Of many models it has some of those with the `wanted` words in their name or state.
        """
        totals = by_model([*snapshot.counters.values(), *snapshot.gauges.values()])
        nodes: defaultdict[object, Counter[str]] = defaultdict(Counter)
        for replica in snapshot.replicas:
            nodes[replica.key.id, replica.key.version][replica.node] += 1
        served = {(model.name, int(model.version)) for model in models}
        # A row has no namespace, so one that failed may share its name with one that serves.
        rows = [
            _Row(None, _unserved(row), {})
            for row in snapshot.rows
            if row.reason or (row.name, row.version) not in served
        ]
        for model in models:
            key = (model.id, int(model.version))
            state = _state(model, key in nodes) | {"name": model.name}
            rows.append(_Row(model, state, totals.get(key, {})))

        namespaces = Counter(id.name for id in {model.id for model in models})
        versions = Counter(model.id for model in models)
        entries = []
        for shown, entry, values in _chosen(rows, wanted):
            if shown is not None:
                facts = (target, namespaces[shown.name] > 1, versions[shown.id] > 1)
                on = nodes.get((shown.id, int(shown.version)), Counter())
                entry = self._description(shown, *facts) | entry
                entry |= {"nodes": sorted(on.items()), "totals": _totals(values)}
            entries.append(entry)
        return {
            "version": __version__,
            "ready": self._plane.ready,
            "ingresses": len(snapshot.ingresses),
            "nodes": len({*snapshot.ingresses, *(each.node for each in snapshot.replicas)}),
            "total": len(rows),
            "failed": sum(row.entry["state"] == "failed" for row in rows),
            "models": sorted(entries, key=lambda entry: (entry["name"], "totals" not in entry)),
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


def _state(model: ServedModel, has_replicas: bool) -> dict[str, str]:
    is_ensemble = model.config.platform == "ensemble"
    if not model.ready:
        reason = "One of its steps is not ready." if is_ensemble else "No replica takes requests."
        return {"state": "unready", "reason": reason}
    if has_replicas or is_ensemble:
        return {"state": "ready", "reason": ""}
    return {"state": "scaled to zero", "reason": "The next request loads it."}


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
