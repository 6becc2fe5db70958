"""Protobuf messages that no package of ours defines, declared by the few fields that are read."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def declare(**messages: dict[str, tuple[int, str]]) -> dict[str, Any]:
    """Make message classes. A field is a number and a type, which ends in [] if it is repeated.

    The messages get a pool of their own, so their names clash with nobody's.
    """
    file = descriptor_pb2.FileDescriptorProto(name="declared.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for key, (number, written) in fields.items():
            field, kind = message.field.add(name=key, number=number), written.removesuffix("[]")
            field.label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
            if kind in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))
