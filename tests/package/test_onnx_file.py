import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from accel.errors import PackageError
from accel.package.onnx_file import external_files, graph_from_model, load_graph
from accel.package.stored import StoredTensor, read_tensor
from tests.tiny_models import decoder_model, save

node = helper.make_node


def model_of(nodes, initializers=(), functions=(), outputs=("y",)):
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in ("x", *outputs)]
    graph = helper.make_graph(nodes, "g", ports[:1], ports[1:], initializers)
    opsets = [helper.make_opsetid("ai.onnx", 21), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, functions=functions, opset_imports=opsets)


def function(name, inputs, outputs, nodes, **options):
    return helper.make_function("local", name, inputs, outputs, nodes, [helper.make_opsetid("", 18)], **options)


def with_data_at(location):
    weight = numpy_helper.from_array(np.ones(2, np.float32), "w")
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    return model_of([node("Add", ["x", "w"], ["y"])], [weight]).SerializeToString()


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.textproto"])
def test_external_weights_stay_in_the_file_until_they_are_read(tmp_path, name):
    model = decoder_model(layers=1)
    graph = load_graph(save(model, tmp_path / name, external=True))
    for tensor in model.graph.initializer:
        np.testing.assert_array_equal(graph.initializers[tensor.name], numpy_helper.to_array(tensor))
    assert isinstance(graph.initializers["head"], StoredTensor)
    assert not graph.initializers["head"].read().flags.writeable


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.uint4])
def test_narrow_types(tmp_path, dtype, external):
    weight = (np.arange(4097) % 8).astype(dtype)
    model = model_of([node("Identity", ["w"], ["y"])], [numpy_helper.from_array(weight, "w")])
    loaded = read_tensor(load_graph(save(model, tmp_path / "m.onnx", external=external)).initializers["w"])
    assert loaded.dtype == dtype
    np.testing.assert_array_equal(loaded.astype(np.float32), weight.astype(np.float32))


def test_missing_and_cut_off_files(tmp_path):
    path = save(decoder_model(), tmp_path / "model.onnx", external=True)
    data = tmp_path / "model.onnx_data"
    assert external_files(onnx.load(path, load_external_data=False)) == [data.name]
    for size in (data.stat().st_size - 1, 0):
        data.write_bytes(data.read_bytes()[:size])
        with pytest.raises(PackageError, match=r"model\.onnx_data, which has only .* cut off"):
            load_graph(path)
    data.unlink()
    with pytest.raises(PackageError, match=r"model\.onnx_data, which is missing"):
        load_graph(path)
    for content, message in (
        (path.read_bytes()[:900], "cut off"),
        (b"", "cut off"),
        (b"version https://git-lfs", "LFS"),
    ):
        path.write_bytes(content)
        with pytest.raises(PackageError, match=message):
            load_graph(path)
    with pytest.raises(PackageError, match="no such file"):
        load_graph(tmp_path / "other.onnx")


@pytest.mark.parametrize("location", ["../outside", "..\\outside", "{tmp}/outside", "link", "C:/outside", "a\0b"])
def test_external_data_stays_inside_the_package(tmp_path, location):
    (tmp_path / "outside").write_bytes(bytes(8))
    (tmp_path / "package").mkdir()
    (tmp_path / "package/link").symlink_to(tmp_path / "outside")
    (tmp_path / "package/m.onnx").write_bytes(with_data_at(location.format(tmp=tmp_path)))
    with pytest.raises(PackageError, match=r"outside the package|not a path relative"):
        load_graph(tmp_path / "package/m.onnx")


def test_external_data_may_lie_anywhere_under_the_root(tmp_path):
    (tmp_path / "shared.data").write_bytes(np.float32([3, 4]).tobytes())
    (tmp_path / "part").mkdir()
    (tmp_path / "part/m.onnx").write_bytes(with_data_at("../shared.data"))
    assert load_graph(tmp_path / "part/m.onnx", tmp_path).initializers["w"].tolist() == [3, 4]


def test_nodes_are_ordered_and_constants_become_initializers():
    nodes = [node("Neg", ["a"], ["y"]), node("Add", ["x", "c"], ["a"]), node("Constant", [], ["c"], value_floats=[1.0])]
    graph = graph_from_model(model_of(nodes))
    assert [(n.op, n.domain, n.opset) for n in graph.nodes] == [("Add", "", 21), ("Neg", "", 21)]
    assert graph.initializers["c"].dtype == np.float32
    assert graph.inputs[0].shape == ("n", 2)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", ["x", "ghost"], ["y"], "sum")], "'sum'.* reads 'ghost'"),
        ([node("Neg", ["x"], ["z"])], "returns 'y'"),
        ([node("Neg", ["z"], ["y"]), node("Neg", ["y"], ["z"])], "cycle"),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], "'y' a second time"),
    ],
)
def test_broken_wiring_is_named(nodes, message):
    with pytest.raises(PackageError, match=message):
        graph_from_model(model_of(nodes))


def test_functions_are_inlined_with_their_attributes_and_opset():
    leaky = node("LeakyRelu", ["a"], ["t"])
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT))
    body, slope = [leaky, node("Clip", ["t", "low"], ["b"])], helper.make_attribute("slope", 0.5)
    calls = [node("F", ["x"], ["h"], domain="local"), node("F", ["h"], ["y", "copy"], domain="local", slope=0.25)]
    functions = [function("F", ["a", "low"], ["b", "a"], body, attribute_protos=[slope])]
    nodes = graph_from_model(model_of(calls, functions=functions, outputs=("y", "copy"))).nodes
    assert [n.op for n in nodes] == ["LeakyRelu", "Clip", "LeakyRelu", "Clip", "Identity"]
    assert [nodes[0].attributes, nodes[2].attributes] == [{"alpha": 0.5}, {"alpha": 0.25}]
    assert nodes[0].outputs != nodes[2].outputs
    assert (nodes[3].inputs, nodes[3].outputs, nodes[3].opset) == ((*nodes[2].outputs, ""), ("y",), 18)
    assert (nodes[4].inputs, nodes[4].outputs) == (("h",), ("copy",))


def test_a_recursive_function_is_refused():
    functions = [function("F", ["a"], ["b"], [node("F", ["a"], ["b"], domain="local")])]
    with pytest.raises(PackageError, match="recurse"):
        graph_from_model(model_of([node("F", ["x"], ["y"], domain="local")], functions=functions))
