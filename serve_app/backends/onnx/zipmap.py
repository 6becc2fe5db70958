"""Turns a classifier's `ZipMap` outputs, which are lists of dicts, back into their tensors.

scikit-learn's exporter ends a model so by default. The columns keep the order of the classes.
"""

from pathlib import Path
from typing import Any

from serve_app.core.protobuf import declare

_FLOAT, _OPSET = 1, 13
# The parts of onnx.proto that are needed. Protobuf carries the other fields along.
_MESSAGES = declare(
    Model={"graph": (7, "Graph"), "opsets": (8, "Opset[]")},
    Opset={"domain": (1, "string"), "version": (2, "int64")},
    Graph={"nodes": (1, "Node[]"), "outputs": (12, "Value[]"), "values": (13, "Value[]")},
    Node={
        "inputs": (1, "string[]"),
        "outputs": (2, "string[]"),
        "operator": (4, "string"),
        "attributes": (5, "bytes[]"),
        "domain": (7, "string"),
    },
    Attribute={"integers": (8, "int64[]"), "strings": (9, "bytes[]")},
    Value={"name": (1, "string"), "type": (2, "Type")},
    Type={"tensor": (1, "Tensor")},
    Tensor={"element": (1, "int32"), "shape": (2, "Shape")},
    Shape={"dims": (1, "Dim[]")},
    Dim={"size": (1, "int64")},
)


def gives_maps(outputs: list[Any]) -> bool:
    return any(output.type.startswith("seq(map(") for output in outputs)


def without_zipmap(file: Path) -> bytes:
    model = _MESSAGES["Model"].FromString(file.read_bytes())
    classes: dict[str, int] = {}  # By the name of each value that was a list of dicts.
    for node in model.graph.nodes:
        if node.operator == "ZipMap":
            labels = map(_MESSAGES["Attribute"].FromString, node.attributes)
            classes[node.outputs[0]] = sum(len(x.integers) + len(x.strings) for x in labels)
            node.operator, node.domain = "Identity", ""
            del node.attributes[:]
    for value in (*model.graph.outputs, *model.graph.values):
        if value.name in classes:
            shape = {"dims": [{}, {"size": classes[value.name]}]}
            value.type.CopyFrom(_MESSAGES["Type"](tensor={"element": _FLOAT, "shape": shape}))
    if all(opset.domain not in ("", "ai.onnx") for opset in model.opsets):
        model.opsets.add(version=_OPSET)
    return bytes(model.SerializeToString())
