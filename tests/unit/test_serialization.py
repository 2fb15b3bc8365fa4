"""Pickles that contain bytecode load only under the Python version that created them."""

import pickle

import cloudpickle
import pytest

from botpot import serialization
from botpot.exceptions import PythonVersionError
from botpot.serialization import PYTHON_VERSION, load_pickle, serialize_object


def build_local_instance():
    offset = 3

    class Shifter:
        def shift(self, values):
            return list(value + offset for value in values)  # noqa: C400

    return Shifter()


@pytest.mark.parametrize("serialize", [serialize_object, cloudpickle.dumps])
def test_bytecode_from_same_python_version_loads(serialize, tmp_path):
    (path := tmp_path / "model.pkl").write_bytes(serialize(build_local_instance()))
    assert load_pickle(path).shift([1]) == [4]
    assert pickle.loads(path.read_bytes()).shift([1]) == [4]


def test_pickle_loads_rejects_bytecode_from_other_python_version_and_names_both(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "PYTHON_VERSION", "3.99")
        with_code, without_code = serialize_object(build_local_instance()), serialize_object([len])
    expected = rf"Shifter.shift .* under Python 3.99, which Python {PYTHON_VERSION} cannot run"
    with pytest.raises(PythonVersionError, match=expected):
        pickle.loads(with_code)
    assert pickle.loads(without_code) == [len]
