"""What the requests and responses of a served model need to know of its config."""

from serve_app.backends.base import Context
from serve_app.config.hidden_tensors import with_hidden_tensors
from serve_app.config.model_config import ConfigError
from serve_app.core.errors import quote
from serve_app.core.log import logger, printable

_CPU_ONLY = "FORCE_CPU_ONLY_INPUT_TENSORS"
_MOST_NAMES_WARNED_OF = 100


class ModelTraits:
    def __init__(self, context: Context) -> None:
        config = context.config
        self.decoupled: bool = config.model_transaction_policy.decoupled
        given = context.text(_CPU_ONLY) or "yes"
        if given.lower() not in ("yes", "no"):
            cause = f"parameter {_CPU_ONLY} must be yes or no, not {given!r}"
            raise ConfigError(cause, f'"{_CPU_ONLY}"')
        self.cpu_only = given.lower() == "yes"
        self._model = printable(config.name)
        self._outputs = [entry.name for entry in with_hidden_tensors(config).output]
        self._warned: set[str] = set()

    def note_unsent(self, output: str) -> None:
        """Warn once of an output that no request can ask for, since the config lacks it."""
        is_new = output not in self._outputs and output not in self._warned
        if is_new and len(self._warned) < _MOST_NAMES_WARNED_OF:
            self._warned.add(output)
            logger.warning(
                "%s gave the output %s, which is dropped: its config has only %s",
                self._model,
                quote(output),
                self._outputs,
            )
