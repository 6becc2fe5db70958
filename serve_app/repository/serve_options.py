"""`serve.yaml`: what a model asks of the cluster, which Triton's config cannot say."""

from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from serve_app.errors import LoadError
from serve_app.strict import StrictModel, explain


class ActorOptions(StrictModel):
    """Serve's `ray_actor_options`."""

    num_cpus: NonNegativeFloat = Field(default=0, allow_inf_nan=False)
    num_gpus: NonNegativeFloat | None = Field(default=None, allow_inf_nan=False)
    memory: PositiveFloat | None = None
    resources: dict[str, NonNegativeFloat] | None = None
    accelerator_type: str | None = None
    label_selector: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None

    @field_validator("num_gpus")
    @classmethod
    def _fraction_or_whole(cls, value: float) -> float:
        if value > 1 and not value.is_integer():
            raise ValueError(f"{value} is neither a fraction of one GPU nor a whole number")
        return value


class ServeOptions(StrictModel):
    num_replicas: PositiveInt | None = None
    ray_actor_options: ActorOptions = Field(default_factory=ActorOptions)
    max_replicas_per_node: int | None = Field(default=None, ge=1, le=100)
    health_check_period_s: PositiveFloat = 1
    health_check_timeout_s: PositiveFloat = 30
    graceful_shutdown_timeout_s: PositiveFloat | None = None
    max_queued_requests: PositiveInt = 10_000
    max_queued_bytes: PositiveInt = 2**30
    padding: dict[str, Any] = Field(default_factory=dict)
    trim: dict[str, list[int]] = Field(default_factory=dict)

    def for_serve(self) -> dict[str, Any]:
        """Those that are options of a Serve deployment."""
        ours = {"max_queued_requests", "max_queued_bytes", "padding", "trim"}
        return self.model_dump(exclude_none=True, exclude=ours)

    def over(self, defaults: Self) -> Self:
        """These options, with `defaults` for those not given."""
        mine, base = self.model_dump(exclude_unset=True), defaults.model_dump(exclude_unset=True)
        actor = base.get("ray_actor_options", {}) | mine.get("ray_actor_options", {})
        return self.model_validate(base | mine | {"ray_actor_options": actor})


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_options(text: str | bytes, source: str | Path) -> ServeOptions:
    try:
        return ServeOptions.model_validate(yaml.load(text, _Loader) or {})
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LoadError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise LoadError(f"{source}: {error}") from None
    except ValidationError as error:
        raise LoadError(f"{source}: {explain(error)}") from None
