"""Run by amd-python: makes the calls on its standard input, and prints what each gave."""

import json
import sys

import amdinfer
import numpy as np


def parameters(given):
    result = amdinfer.ParameterMap()
    for key, value in given.items():
        result.put(key, value)
    return result


def accessor(datatype):
    return "StringData" if datatype == "BYTES" else f"{datatype.capitalize()}Data"


def infer(client, model, tensors, given=None):
    request, kept = amdinfer.InferenceRequest(), []
    request.id, request.parameters = "7", parameters(given or {})
    for name, datatype, shape, data in tensors:
        tensor = amdinfer.InferenceRequestInput()
        tensor.name, tensor.shape = name, shape
        tensor.datatype = getattr(amdinfer.DataType, datatype)
        if datatype == "BYTES":
            array = np.frombuffer(data.encode() + b"past the end\0", np.uint8)
        else:
            array = np.array(data, datatype.lower().replace("fp", "float").replace("bool", "uint8"))
        getattr(tensor, "set" + accessor(datatype.replace("BOOL", "UINT8")))(array)
        request.addInputTensor(tensor)
        kept.append((tensor, array))  # The client holds only pointers.
    response = client.modelInfer(model, request)
    assert (response.id, response.model) == ("7", model)
    outputs = []
    for output in response.getOutputs():
        datatype = output.datatype.str()
        array = getattr(output, "get" + accessor(datatype.replace("BOOL", "UINT8")))()
        data = array.tobytes().decode() if datatype == "BYTES" else array.tolist()
        outputs.append([output.name, datatype, output.shape, data])
    return outputs


def call(client, method, *arguments):
    if method == "modelInfer":
        return infer(client, *arguments)
    arguments = [parameters(each) if isinstance(each, dict) else each for each in arguments]
    result = getattr(client, method)(*arguments)
    if method == "modelMetadata":
        first = result.getInputs()[0]
        return [result.name, result.getPlatform(), first.name, first.datatype.str(), first.shape]
    return result.name if method == "serverMetadata" else result


def main(protocol, port):
    if protocol == "http":
        client = amdinfer.HttpClient(f"http://127.0.0.1:{port}")
    else:
        client = amdinfer.GrpcClient(f"127.0.0.1:{port}")
    results = []
    for each in json.load(sys.stdin):
        try:
            results.append(call(client, *each))
        except (amdinfer.BadStatus, amdinfer.RuntimeError) as error:
            results.append(f"refused: {error}")
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
