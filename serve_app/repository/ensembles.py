"""Planning all of a repository's ensembles, once the other models have loaded or failed."""

from collections.abc import Iterable, Mapping

from serve_app.errors import LoadError
from serve_app.repository.config import CONFIG_FILE, ConfigError, ModelConfig
from serve_app.repository.ensemble_plan import Loaded, Plan, plan_ensemble
from serve_app.repository.scan import ModelSource


def plan_ensembles(
    sources: Iterable[ModelSource], loaded: Mapping[tuple[str, int], ModelConfig]
) -> dict[str, Plan | LoadError]:
    """By name. An ensemble with a decoupled step has its config marked as decoupled too."""
    ensembles = {source.config.name: source for source in sources}
    outcomes: dict[str, Plan | LoadError] = {}
    within: list[str] = []

    def find(name: str, version: str) -> Loaded:
        if name in within:
            cycle = " -> ".join([*within[within.index(name) :], name])
            raise LookupError(f"the ensembles contain one another: {cycle}")
        versions = {
            number: Loaded(config) for (known, number), config in loaded.items() if known == name
        }
        if name in ensembles:
            plan = outcome(name)
            if isinstance(plan, LoadError):
                raise LookupError(f"it failed to load: {plan}")
            versions = dict.fromkeys(ensembles[name].versions, Loaded(ensembles[name].config, plan))
        if not versions:
            raise LookupError("no such model is in the repository, or it failed to load")
        if version and int(version) not in versions:
            raise LookupError(
                f"its model_version is {version}, but those loaded are {sorted(versions)}; "
                "-1 means the highest"
            )
        return versions[int(version) if version else max(versions)]

    def outcome(name: str) -> Plan | LoadError:
        if name not in outcomes:
            source = ensembles[name]
            within.append(name)
            try:
                plan = outcomes[name] = plan_ensemble(source.config, find)
                source.config.model_transaction_policy.decoupled = plan.decoupled
            except ConfigError as error:
                outcomes[name] = error.located(source.directory / CONFIG_FILE)
            within.pop()
        return outcomes[name]

    return {name: outcome(name) for name in ensembles}
