"""The names and shapes in an ONNX file, read without a runtime.

AMD's server goes by the graph, so configs that disagree with theirs are in use.
"""

from typing import Any, TypeAlias

from google.protobuf.message import DecodeError

from serve_app.core.protobuf import declare

Shapes: TypeAlias = dict[str, list[int]]

_Model = declare(
    Model={"graph": (7, "Graph")},
    Graph={"initializer": (5, "Weights[]"), "input": (11, "Value[]"), "output": (12, "Value[]")},
    Weights={"name": (8, "string")},
    Value={"name": (1, "string"), "type": (2, "Type")},
    Type={"tensor_type": (1, "Tensor")},
    Tensor={"shape": (2, "Shape")},
    Shape={"dim": (1, "Size[]")},
    Size={"dim_value": (1, "int64")},
)["Model"]


def read_shapes(data: bytes) -> tuple[Shapes, Shapes]:
    """Of the inputs and the outputs. A damaged file has none: its load will say what is wrong."""
    try:
        graph = _Model.FromString(data).graph
    except DecodeError:
        return {}, {}
    weights = {each.name for each in graph.initializer}
    inputs = {each.name: _shape(each) for each in graph.input if each.name not in weights}
    return inputs, {each.name: _shape(each) for each in graph.output}


def _shape(value: Any) -> list[int]:
    return [size.dim_value or -1 for size in value.type.tensor_type.shape.dim]
