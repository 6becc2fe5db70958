"""Planning all of a server's ensembles over the other models that it has loaded."""

from collections.abc import Iterable, Mapping
from functools import partial

from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId, candidates
from serve_app.repository.ensemble_plan import Plan, StepModel, plan_ensemble
from serve_app.repository.source import ModelSource


def plan_ensembles(
    sources: Iterable[ModelSource],
    models: Mapping[ModelId, Mapping[int, ModelConfig] | str],
    defaults: Mapping[ModelId, int] = {},
) -> dict[ModelId, Plan | LoadError]:
    """Plan each ensemble. `models` has every other model's loaded versions, or why it has none.

    `defaults` has the version for a step that names none, where that is not the highest.
    """
    ensembles = {source.id: source for source in sources}
    known = {*ensembles, *models}
    outcomes: dict[ModelId, Plan | LoadError] = {}
    in_progress: list[ModelId] = []

    def versions_of(id: ModelId) -> dict[int, StepModel]:
        if id in in_progress:
            cycle = " -> ".join(each.name for each in [*in_progress[in_progress.index(id) :], id])
            raise LookupError(f"the ensembles contain one another: {cycle}")
        if id in ensembles:
            plan = outcome(id)
            if isinstance(plan, LoadError):
                raise LookupError(f"it failed to load: {plan}")
            return dict.fromkeys(ensembles[id].versions, StepModel(id, ensembles[id].config, plan))
        if isinstance(loaded := models[id], str):
            raise LookupError(loaded)
        return {number: StepModel(id, config) for number, config in loaded.items()}

    def find(namespace: str, name: str, version: str) -> StepModel:
        matches = candidates(name, namespace, known)
        if not matches:
            raise LookupError("no such model is in the repository")
        if len(matches) > 1:
            raise LookupError(f"{len(matches)} other repositories each have a model of this name")
        versions = versions_of(matches[0])
        if version and int(version) not in versions:
            cause = f"its model_version is {version}, but those loaded are {sorted(versions)}"
            raise LookupError(f"{cause}; -1 means the highest")
        return versions[int(version) if version else defaults.get(matches[0], max(versions))]

    def outcome(id: ModelId) -> Plan | LoadError:
        if id not in outcomes:
            in_progress.append(id)
            try:
                outcomes[id] = plan_ensemble(ensembles[id].config, partial(find, id.namespace))
            except ConfigError as error:
                outcomes[id] = ensembles[id].file.locate(error)
            in_progress.pop()
        return outcomes[id]

    return {id: outcome(id) for id in ensembles}
