"""Writing small prototexts by hand."""

import pytest

import lbref as lb

OPERATOR = (
    "operator_layer {{ ops {{ parameters {{ [type.googleapis.com/lbann_data.{}Operator] {{ {} }} }} }} }}"
)


def reader(dims):
    """A fixture that imports a text, by default with these input dims."""

    @pytest.fixture
    def read(tmp_path):
        def read(text, input_dims=dims, **keywords):
            (path := tmp_path / "m.prototext").write_bytes(text.encode() if isinstance(text, str) else text)
            return lb.import_prototext(path, input_dims, **{"backend": "reference", **keywords})

        return read

    return read


def after_input(*lines):
    return "\n".join(['model { layer { name: "x" input {} }', *lines, "}"])


def layer(name, parents, body):
    return f'layer {{ name: "{name}" parents: {parents.split()} {body} }}'
