"""Runs an MLflow model through its `python_function` flavour. The signature gives the tensors."""

import os
import threading
from typing import Any

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import mlflow.pyfunc
import numpy as np
import pandas
from mlflow.exceptions import MlflowException

from serve_app.backends.base import Backend, Context
from serve_app.backends.graph import GraphTensor
from serve_app.backends.tables.base import (
    TableBackend,
    Tensors,
    data_frame,
    datatype_for,
    unpickling,
)
from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import Code, LoadError, RequestError, describe
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Array

_INPUT, _OUTPUT = "input", "predict"
"""The names of an input and an output that have none in the signature."""


def open_model(context: Context) -> Backend:
    try:
        with unpickling:  # MLflow refuses a folder that is reached by a link.
            folder = str(context.file.parent.resolve())
            model = mlflow.pyfunc.load_model(folder, suppress_warnings=True)
    except Exception as error:  # It runs the model's own code.
        raise LoadError(f"MLflow cannot load {context.file}: {describe(error)}") from None
    if model.metadata.signature is None and "sklearn" in model.metadata.flavors:
        from serve_app.backends.tables.scikit_learn import ScikitLearnBackend

        return ScikitLearnBackend(context, model.get_raw_model())
    return MlflowBackend(context, model)


class MlflowBackend(TableBackend):
    def __init__(self, context: Context, model: Any) -> None:
        super().__init__(context)
        self._model = model
        self._takes = model.metadata.get_input_schema()
        self._gives = model.metadata.get_output_schema()
        self._parameters = {spec.name for spec in model.metadata.get_params_schema() or ()}
        self._current = threading.local()

    def complete_config(self) -> None:
        # Code of the user's own may not treat each row apart, and parameters hold for one request.
        is_own_code = self._model.metadata.flavors.keys() == {"python_function"}
        specs = [*(self._takes or ()), *(self._gives or ())]
        has_rows = all(getattr(spec, "shape", (-1,))[:1] == (-1,) for spec in specs)
        batches = has_rows and not (is_own_code or self._parameters)
        outputs = {
            name: GraphTensor(tensor.datatype, tensor.shape)
            for name, tensor in _tensors(self._gives, _OUTPUT).items()
        }
        if self._gives is None and "sklearn" in self._model.metadata.flavors:
            from serve_app.backends.tables.estimators import outputs_of

            outputs[_OUTPUT] = next(iter(outputs_of(self._model.get_raw_model()).values()))
        self.declare(_tensors(self._takes, _INPUT), outputs, batches)

    def prepare(self, config: ModelConfig) -> None:
        super().prepare(config)
        specs = self._takes or ()
        binary = {spec.name or _INPUT for spec in specs if _type_name(spec) == "binary"}
        self.text_inputs = set(self.text_inputs) - binary

    def execute_requests(self, requests: list[Request]) -> list[Response]:
        given = requests[0].parameters
        self._current.parameters = {name: given[name] for name in self._parameters & given.keys()}
        return super().execute_requests(requests)

    def is_bad_input(self, error: Exception) -> bool:
        is_refusal = isinstance(error, MlflowException) and error.get_http_status_code() == 400
        return is_refusal or super().is_bad_input(error) or "enforce schema" in str(error)

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        result = self._model.predict(self._data(inputs), self._current.parameters or None)
        return [self.as_output(name, self._part(result, name)) for name in names]

    def _data(self, inputs: dict[str, Array]) -> Any:
        """The inputs in the form of the signature: a table, an array, or named arrays."""
        schema = self._takes
        if schema is None:
            return next(iter(inputs.values())) if len(inputs) == 1 else inputs
        if schema.is_tensor_spec():
            arrays = {
                spec.name or _INPUT: _as_tensor(inputs[spec.name or _INPUT], spec)
                for spec in schema
            }
            return arrays if schema.has_input_names() else arrays[_INPUT]
        if not schema.has_input_names():
            return pandas.DataFrame(inputs[_INPUT])
        table = data_frame(inputs, schema.input_names())
        for spec in schema:
            if _type_name(spec) == "datetime" and spec.name in table:
                table[spec.name] = pandas.to_datetime(table[spec.name], format="ISO8601")
        return table

    def _part(self, result: Any, name: str) -> Any:
        if isinstance(result, list) and result and isinstance(result[0], dict):
            result = pandas.DataFrame(result)
        if isinstance(result, dict | pandas.DataFrame) and name in result:
            return result[name]
        if len(self.outputs) == 1 and not isinstance(result, dict):
            return result
        raise RequestError(f"the model's result has no {name!r}", Code.INTERNAL)


def _type_name(spec: Any) -> str:
    return str(getattr(spec.type, "name", ""))


def _as_tensor(array: Array, spec: Any) -> Array:
    """A tensor of one dimension arrives with two, since a row has at least one."""
    array = array.reshape(-1) if len(spec.shape) == 1 else array
    return array.astype(spec.type) if np.dtype(spec.type).kind in "US" else array


def _tensors(schema: Any, unnamed: str) -> Tensors:
    if schema is None:
        return {unnamed: GraphTensor("FP64", (-1,))}
    if schema.is_tensor_spec():
        return {x.name or unnamed: GraphTensor(datatype_for(x.type), x.shape[1:]) for x in schema}
    for spec in schema:
        if not hasattr(spec.type, "to_numpy"):
            cause = f"the signature's column {spec.name!r} is an {type(spec.type).__name__}"
            raise LoadError(f"{cause}, and tensors carry only plain values")
    datatypes = [datatype_for(spec.type.to_numpy()) for spec in schema]
    if not schema.has_input_names():
        if len(set(datatypes)) > 1:
            raise LoadError("the signature's columns differ in type, so they need names")
        return {unnamed: GraphTensor(datatypes[0], (len(datatypes),))}
    named = zip(schema, datatypes, strict=True)
    return {spec.name: GraphTensor(kind, (1,), not spec.required) for spec, kind in named}
