"""The exceptions that Python models raise and catch."""


class TritonModelException(Exception):
    """Raised by misuse of this API, and by models to fail a whole batch."""

    def message(self) -> str:
        return str(self)


class ArgumentTypeError(TypeError, TritonModelException):
    """Triton raises TypeError for an argument of the wrong type. A model may catch either."""
