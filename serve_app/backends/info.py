"""What can be known of a backend without importing its runtime."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendInfo:
    implementation: str
    """`module:class`, imported only by the process that runs the model."""
    threaded: bool
    """Whether it releases the GIL, so that instances can be threads which share the weights."""
    package: str = ""
    """Its runtime, if that does not come with Manta: the name of both module and package."""
    default_cpu_count: int = 1
    completes_config: bool = True
    """Whether a model's file can tell what its config leaves out."""
    settings: tuple[str, ...] = ()
    """The `backend_config` names that it acts on."""
    fields: tuple[str, ...] = ()
    """The config fields that it acts on, of those that not every backend does."""
    parameters: tuple[str, ...] | None = None
    """The config `parameters` that it acts on; None if they are for the model to read."""
    ignored_parameters: tuple[str, ...] = ()
    accelerators: tuple[str, ...] = ()
    """The execution accelerators that it acts on, such as `gpu:tensorrt`."""
    also_needs: tuple[str, ...] = ()
    """What to install with `package`."""

    @property
    def install_command(self) -> str:
        return " ".join(("pip install", self.package, *self.also_needs))

    def reads_parameter(self, key: str) -> bool:
        if self.parameters is None:
            return key not in self.ignored_parameters
        return key in self.parameters
