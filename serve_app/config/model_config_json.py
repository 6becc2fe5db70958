"""A config as Triton prints it in JSON, for clients and for Python models."""

from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from serve_app.config.model_config import ModelConfig

_INT64_TYPES = (FieldDescriptor.CPPTYPE_INT64, FieldDescriptor.CPPTYPE_UINT64)


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """A config as Triton's JSON: defaults are printed, and 64-bit integers are not quoted."""
    printed = json_format.MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return _unquote_message(printed, config.DESCRIPTOR)


def _unquote_message(message: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    fields = [field for field in descriptor.fields if field.name in message]
    return {field.name: _unquote(message[field.name], field) for field in fields}


def _unquote(value: Any, field: Any) -> Any:
    if isinstance(value, list):
        return [_unquote(item, field) for item in value]
    if field.message_type is None:
        return int(value) if field.cpp_type in _INT64_TYPES else value
    if field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        return {key: _unquote(item, entry) for key, item in value.items()}
    return _unquote_message(value, field.message_type)
