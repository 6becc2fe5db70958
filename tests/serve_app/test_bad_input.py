"""Whatever a parser is given, it raises only its own error. `tests/fuzz` looks further."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import files, requests
from tests.support.amd import TOML
from tests.support.properties import damaged, seeded

TARGETS = requests.TARGETS | files.TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_samples_are_valid(name):
    for sample in TARGETS[name].samples:
        TARGETS[name].read(sample)
        assert TARGETS[name].accepts(sample)


@pytest.mark.parametrize("name", TARGETS)
@seeded(20)
@given(st.data())
def test_damaged_input_is_read_or_refused(name, data):
    target = TARGETS[name]
    sample = data.draw(damaged(target.samples))
    assert target.accepts(sample) or sample not in target.samples


def _infer(datatype, data, more=""):
    given = f'"name":"{datatype}","datatype":"{datatype}","shape":[1,1],"data":{data}'
    return f'{{"inputs":[{{{given}}}]{more}}}'


DEEP, LONG = "[" * 5000 + "]" * 5000, "9" * 5000
ONNX = 'backend: "onnxruntime" '
REFUSED = [
    ("json", _infer("FP32", DEEP)),
    ("json", _infer("FP32", f"[NaN,{DEEP}]")),
    ("json", _infer("FP32", f"[{LONG}]")),
    ("json", _infer("BF16", f"[{LONG[:400]}]")),
    ("json", _infer("BYTES", r'["\udc00"]')),
    ("json", _infer("FP32", "[NaN]", f',"parameters":{{"priority":{LONG}}}')),
    ("generate", r'{"BYTES":"a","\ud800":1}'),
    ("pbtxt", ONNX + 'input { name: "X" data_type: 99 dims: 1 }'),
    ("pbtxt", ONNX + "instance_group { kind: 99 }"),
    ("pbtxt", ONNX + "input { data_type: 99999999999 }"),
    ("pbtxt", ONNX + f"max_batch_size: {LONG}"),
    ("pbtxt", ONNX + 'sequence_batching { control_input { name: "S" control { kind: 9 } } }'),
    ("yaml", "padding: {X: 2024-13-01}"),
    ("yaml", "num_replicas: !!bool maybe"),
    ("yaml", "num_replicas: !!int ''"),
    ("yaml", "num_replicas: !!timestamp 1"),
    ("yaml", r'requirements: "\UFFFFFFFF"'),
    ("yaml", "padding: !!map [a]"),
    ("yaml", f"num_replicas: {LONG}"),
    ("yaml", f"padding: 0x{LONG}"),
    ("yaml", f"padding: {DEEP[4500:5500]}"),
    ("ovms", '{"model_config_list":[{"config":{"name":"a","shape":"{\\"a\\":' + DEEP + '}"}}]}'),
    ("ovms", '{"model_config_list":[{"config":{"name":"a","base_path":"s3://[/a"}}]}'),
    ("toml", f"a = {DEEP}\n{TOML}"),
    ("toml", f"a = {LONG}\n{TOML}"),
    ("requirements", "a ; " + "(" * 2000 + "os_name == 'a'"),
    ("requirements", "a ; 'x' in extras"),
    ("requirements", "a ; 'x' == 'y'"),
    ("rules", "a{99999999999}"),
    ("rules", "(" * 2000),
    ("rules", "[\udc9e-c]"),
]


@pytest.mark.parametrize(("name", "text"), REFUSED, ids=lambda text: text[:50])
def test_input_that_trips_a_library_is_refused(name, text):
    assert not TARGETS[name].accepts(text.encode(errors="surrogateescape"))
