"""The parameters of requests and tensors, and the names among them that the protocol reserves."""

from collections.abc import Collection
from typing import Any

from serve_app.core.errors import RequestError, quote
from serve_app.core.messages import SEQUENCE_END, SEQUENCE_START, Parameters, Request

MAX_CORRELATION_ID_BYTES = 128
_RESERVED = {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout"}
_RESERVED |= {"headers", "binary_data_output"}
_NOT_A_MODELS = {"sequence_id", "sequence_start", "sequence_end", "binary_data_output"}
"""In another case these are a mistake. A `Timeout` or a `Priority` may be meant for the model."""
_OF_TENSORS = {"classification", "binary_data", "binary_data_size"}
_OF_TENSORS |= {"shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"}


def refuse_wrong_case(what: str, name: str, known: Collection[str]) -> None:
    if name not in known and name.lower() in known:
        raise RequestError(f"{what} {quote(name)} is unknown; did you mean {name.lower()!r}?")


def is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith("triton_")


def apply_to_request(request: Request, given: dict[str, Any]) -> None:
    """Move the reserved parameters into the request's fields. The rest are for the model."""
    for name, value in given.items():
        if name == "sequence_id":
            request.correlation_id = correlation_id(value)
        elif name == "sequence_start":
            request.flags |= SEQUENCE_START if switch(name, value) else 0
        elif name == "sequence_end":
            request.flags |= SEQUENCE_END if switch(name, value) else 0
        elif name == "priority":
            request.priority = unsigned(name, value)
        elif name == "timeout":
            request.timeout_us = unsigned(name, value)
        elif name.startswith("triton_"):
            raise RequestError(f"parameter {quote(name)}: names that start so are reserved")
        else:
            refuse_wrong_case("parameter", name, _NOT_A_MODELS)
            request.parameters[name] = scalar(name, value)


def apply_to_input(request: Request, name: str, given: dict[str, Any]) -> None:
    request.input_parameters = request.input_parameters or {}
    request.input_parameters[name] = of_tensor(given)


def classes_wanted(given: dict[str, Any]) -> int:
    """How many classes a requested output asks for; 0 for the tensor itself."""
    count = of_tensor(given).get("classification", 0)
    return unsigned("classification", count)


def of_tensor(given: dict[str, Any]) -> Parameters:
    for name in given:
        refuse_wrong_case("parameter", name, _OF_TENSORS)
    # Triton ignores a tensor's parameters that are not scalars, so some clients send such ones.
    return {
        name: scalar(name, value)
        for name, value in given.items()
        if name == "classification" or not isinstance(value, list | dict | None)
    }


def correlation_id(value: Any) -> int | str:
    if not isinstance(value, str):
        return unsigned("sequence_id", value)
    if len(value.encode()) > MAX_CORRELATION_ID_BYTES:
        raise RequestError(f"sequence_id is longer than {MAX_CORRELATION_ID_BYTES} bytes")
    return value


def switch(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise RequestError(f"parameter {name!r} must be true or false, not {quote(value)}")
    return value


def unsigned(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        raise RequestError(f"parameter {name!r} must be a whole number from 0, not {quote(value)}")
    return value


def scalar(name: str, value: Any) -> bool | int | float | str:
    if not isinstance(value, bool | int | float | str):
        wanted = "a boolean, number or string"
        raise RequestError(f"parameter {quote(name)} must be {wanted}, not {quote(value)}")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise RequestError(f"parameter {quote(name)} does not fit in 64 bits")
    return value
