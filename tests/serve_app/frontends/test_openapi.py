import jsonschema
import openapi_spec_validator

from tests.support.repository import io


def test_the_document_is_valid_and_each_example_is_answered(repo, serve):
    repo.echo()
    repo.each("odd {name} ü", "max_batch_size: 4" + io("FP16", [2, -1]))
    repo.each("stateful", io("BYTES") + "sequence_batching {}")
    send = "r.get_response_sender().send(reply(Y=get(r)), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)"
    repo.each("streams", io("BOOL") + "model_transaction_policy { decoupled: true }", send)
    client = serve()
    document = client.call("/openapi.json")[1]
    openapi_spec_validator.validate(document)
    assert {"/v2/health/ready", "/v1/chat/completions"} < document["paths"].keys()
    own = {k: v["post"] for k, v in document["paths"].items() if "parameters" not in v}
    assert len(own) == 4
    for path, operation in own.items():
        body = operation["requestBody"]["content"]["application/json"]
        jsonschema.validate(body["example"], body["schema"])
        if path.endswith("/infer"):
            status, answer = client.call(path, body["example"])
            schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
            assert status == 200 and jsonschema.Draft202012Validator(schema).is_valid(answer)
            body["example"]["inputs"][0]["shape"].append(1)
            assert not jsonschema.Draft202012Validator(body["schema"]).is_valid(body["example"])
        else:
            assert b'"Y":false' in client.raw(path, body["example"])[1]
