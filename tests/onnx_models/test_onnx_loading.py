"""What loading an ONNX file refuses, its limits, and the names and copies of weights."""

import pickle
import re

import numpy
import onnx
import pytest
import torch
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx_support import floats, opsets, save, save_node, scales
from support import assert_same

from torch_singa.onnx import _limits, load

MIB = 2**20


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Mul", ["x"], ["y"]), "missing a required argument"),
        (make_node("Sub", ["x", "x", "x"], ["y"]), "too many"),
        (make_node("Add", ["x", ""], ["y"]), "empty string"),
        (make_node("Sum", ["x", ""], ["y"]), "no name"),
        (make_node("Relu", ["x"], ["y", "z"]), "output size 2"),
        (make_node("Softmax", ["x"], ["y"], axis=1.0), "Mismatched attribute type"),
        (make_node("Unsqueeze", ["x"], ["y"], axes=[0]), "input size 1"),
        (make_node("Gelu", ["x"], ["y"]), "No Op registered for Gelu"),
        (make_node("Add", ["x", "index"], ["y"]), "inconsistent type"),
        (make_node("Gather", ["x", "x"], ["y"]), "unsupported type"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_invalid_nodes(node, message, tmp_path):
    with pytest.raises(ValueError, match=f"in the {node.op_type} node.*{message}"):
        load(save(tmp_path, [node], weights={"index": [0]}))


def test_a_name_is_given_once(tmp_path):
    with pytest.raises(ValueError, match="two values named 'y'"):
        load(save(tmp_path, [make_node("Relu", ["x"], ["y"]), make_node("Neg", ["x"], ["y"])]))


def test_bfloat16_is_taken_wherever_float16_is(tmp_path):
    path = save_node(tmp_path, "Sin", 17, [], {}, x_type=TensorProto.BFLOAT16)
    x = torch.randn(3).bfloat16()
    assert_same(load(path)(x), x.sin())


def with_axis(axis):
    """The op, the inputs after an x of two dimensions, and the attributes."""
    row, indices = floats(3), numpy.zeros((2, 3), "int64")
    attribute = {
        **dict.fromkeys(["Flatten", "Softmax", "LogSoftmax", "Hardmax", "ArgMax", "LpNormalization", "Unique"], ()),
        **{op: [row] for op in ("LayerNormalization", "RMSNormalization")},
        "Gather": [[0]],
        "GatherElements": [indices],
        "ScatterElements": [indices, floats(2, 3)],
        "Concat": [floats(2, 3)],
        "Split": [[2]],
        "TopK": [[1]],
        "Compress": [[True]],
        "QuantizeLinear": [row],
        "TensorScatter": [floats(2, 1)],
    }
    last_input = {
        **{op: [[axis]] for op in ("Squeeze", "Unsqueeze", "ReduceSum", "ReduceMean", "ReduceProd")},
        "CumSum": [axis],
        "Slice": [[0], [1], [axis]],
        "Pad": [[0, 0], None, [axis]],
        "DFT": [None, axis],
    }
    return [
        *((op, others, {"axis": axis}) for op, others in attribute.items()),
        *((op, others, {}) for op, others in last_input.items()),
        ("Resize", [None, scales(1)], {"axes": [axis]}),
        ("Transpose", [], {"perm": [0, axis]}),
        ("GatherND", [[[0], [0]]], {"batch_dims": axis}),
    ]


@pytest.mark.parametrize("axis", [3, -4])
def test_axes_out_of_range(axis, tmp_path):
    for op, others, attributes in with_axis(axis):
        path = save_node(tmp_path, op, 24, others, attributes, ("y", "places")[: 1 + (op == "TopK")])
        with pytest.raises(IndexError, match=f"(?s)out of range.*in the {op} node"):
            load(path).to("singa")(torch.ones(2, 3, device="singa"))


@pytest.mark.parametrize(
    ("op", "others", "message"),
    [
        ("Unsqueeze", [[0, -4]], "twice"),
        ("Slice", [[0, 0], [1, 1], [1, -1]], "twice"),
        ("Pad", [[1, 1]], "2 pads for 2 axes"),
        ("Tile", [[1, 1, 1]], "3 repeats for 2"),
        ("Split", [[1, 1]], "2 parts for 1 outputs"),
    ],
)
def test_lists_that_do_not_fit_the_input(op, others, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(save_node(tmp_path, op, 18, others, {}))(torch.ones(2, 3))


def call(level, source, result, **attributes):
    return make_node(f"F{level}", [source], [result], domain="local", **attributes)


def passing(node, name, kind):
    """The node, which takes an attribute from the call of the function that it is in."""
    node.attribute.append(AttributeProto(name=name, ref_attr_name=name, type=kind))
    return node


def save_calls(folder, innermost, levels, body, x="x", **attributes):
    """Function 0 has the innermost nodes, and function n + 1 has `body(n)`. The graph calls the last."""
    bodies = [innermost, *map(body, range(levels))]
    functions = [
        helper.make_function("local", f"F{level}", ["a"], ["b"], nodes, opsets(), list(attributes))
        for level, nodes in enumerate(bodies)
    ]
    nodes = [make_node("Identity", ["x"], [x])] * (x != "x") + [call(levels, x, "y", **attributes)]
    return save(folder, nodes, functions=functions)


def twice(level):
    return [call(level, "a", "t"), call(level, "t", "b")]


def in_branches(level):
    def branch(name):
        return helper.make_graph([call(level, "a", name)], name, [], [helper.make_empty_tensor_value_info(name)])

    return [make_node("If", ["a"], ["b"], then_branch=branch("then"), else_branch=branch("else"))]


NEGATE = [make_node("Neg", ["a"], ["b"])]
LARGE_TENSOR = numpy_helper.from_array(numpy.ones(MIB // 4, "float32"))


def test_functions_within_the_limits(tmp_path):
    increment = [make_node("Constant", [], ["one"], value_float=1.0), make_node("Add", ["a", "one"], ["b"])]
    assert load(save_calls(tmp_path, increment, 9, twice))(torch.zeros(1)).item() == 2**9
    deepest = save_calls(tmp_path, NEGATE, _limits.MAX_NESTING - 1, lambda level: [call(level, "a", "b")])
    assert load(deepest)(torch.ones(1)).item() == -1


def test_a_function_has_its_default_attributes(tmp_path):
    body = [passing(make_node("LeakyRelu", ["a"], ["b"]), "alpha", AttributeProto.FLOAT)]
    default = [helper.make_attribute("alpha", 0.5)]
    function = helper.make_function("local", "F0", ["a"], ["b"], body, opsets(), attribute_protos=default)
    path = save(tmp_path, [call(0, "x", "t"), call(0, "t", "y", alpha=0.25)], functions=[function])
    assert load(path)(torch.tensor([-8.0])).item() == -1


def test_an_attribute_that_is_passed_on_keeps_its_default(tmp_path):
    def with_alpha(node):
        return passing(node, "alpha", AttributeProto.FLOAT)

    def function(level, body, **attributes):
        return helper.make_function("local", f"F{level}", ["a"], ["b"], body, opsets(), **attributes)

    leaky = with_alpha(make_node("LeakyRelu", ["a"], ["b"]))
    functions = [function(0, [leaky], attribute_protos=[helper.make_attribute("alpha", 0.5)])]
    functions += [function(level, [with_alpha(call(level - 1, "a", "b"))], attributes=["alpha"]) for level in (1, 2)]
    path = save(tmp_path, [call(2, "x", "t"), call(2, "t", "y", alpha=0.25)], functions=functions)
    assert load(path)(torch.tensor([-8.0])).item() == -1
    mixed = [with_alpha(make_node("LeakyRelu", ["a"], ["t"])), with_alpha(call(0, "t", "b"))]
    functions[1] = function(1, mixed, attributes=["alpha"])
    with pytest.raises(NotImplementedError, match="no alpha, whose uses have different defaults"):
        load(save(tmp_path, [call(2, "x", "y")], functions=functions))


@pytest.mark.parametrize(
    ("innermost", "levels", "body", "options", "message"),
    [
        (NEGATE, 30, twice, {}, "limit of 250,000 nodes"),
        ([], 30, twice, {}, "limit of 250,000 nodes"),
        (NEGATE, 30, in_branches, {}, "limit of 250,000 nodes"),
        (NEGATE, 2000, lambda level: [call(level, "a", "b")], {}, "limit of 100 levels"),
        ([call(1, "a", "b")], 1, twice, {}, "call themselves"),
        ([make_node("Sum", ["a"] * 1000, ["b"])], 14, twice, {}, "limit of 256 MiB"),
        ([make_node("Constant", [], ["b"], value=LARGE_TENSOR)], 10, twice, {}, "limit of 256 MiB"),
        (
            [passing(make_node("Constant", [], ["b"]), "value", AttributeProto.TENSOR)],
            10,
            lambda level: [passing(node, "value", AttributeProto.TENSOR) for node in twice(level)],
            {"value": LARGE_TENSOR},
            "limit of 256 MiB",
        ),
        (NEGATE, 10, lambda level: [call(level, "a", "t"), call(level, "a", "b")], {"x": "x" * MIB}, "limit of 256"),
    ],
    ids=["doubling", "empty", "branches", "deep", "recursive", "inputs", "constant", "attribute", "name"],
)
def test_functions_past_the_limits(innermost, levels, body, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(save_calls(tmp_path, innermost, levels, body, **options))


def save_external(folder, nodes, tensors):
    """Each tensor, given by its name and its count of floats, starts where the file of data does."""
    model = onnx.load(path := save(folder, nodes))
    for name, count in tensors.items():
        tensor = model.graph.initializer.add(name=name, dims=[count], data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="data")
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_that_overlaps(tmp_path):
    (tmp_path / "data").write_bytes(LARGE_TENSOR.raw_data)
    nodes, names = [make_node("Sum", ["x", "w0", "w1"], ["y"])], [f"w{number}" for number in range(4000)]
    assert load(save_external(tmp_path, nodes, dict.fromkeys(names[:2], MIB // 4)))(torch.ones(1))[-1] == 3
    with pytest.raises(ValueError, match="limit of 256 MiB"):
        load(save_external(tmp_path, nodes, dict.fromkeys(names, MIB // 4)))


def test_a_tensor_past_the_size_of_a_protobuf(tmp_path):
    count = 2**29 + 1
    if torch.singa.mem_get_info()[0] < 8 * count:
        pytest.skip("needs 4 GiB of memory")
    with (tmp_path / "data").open("wb") as data:
        data.seek(4 * (count - 1))
        data.write(scales(7).tobytes())
    nodes = [make_node("Cast", ["x"], ["place"], to=TensorProto.INT64), make_node("Gather", ["w", "place"], ["y"])]
    assert load(save_external(tmp_path, nodes, {"w": count}))(torch.tensor(-1.0)).item() == 7


def save_aliases(folder, count, elements, used):
    aliases = [f"alias{number}" for number in range(count)]
    nodes = [make_node("Identity", ["w"], [alias]) for alias in aliases]
    nodes.append(make_node("Sum", ["x", "w", *aliases[:used]], ["y"]))
    return save(folder, nodes, weights={"w": numpy.ones(elements, "float32")})


def test_unused_aliases_are_only_names(tmp_path):
    model = load(save_aliases(tmp_path, 4000, MIB // 4, used=0)).to("singa")
    assert list(model.state_dict()) == ["weights.w"]
    assert model(torch.ones(1, device="singa"), outputs="alias3999").sum().item() == MIB // 4


def test_equal_weights_train_apart_within_the_limit(tmp_path):
    model = load(save_aliases(tmp_path, 3, 100, used=3))
    assert len({weight.data_ptr() for weight in model.parameters()}) == 4
    with pytest.warns(UserWarning, match="tied"):
        model = load(save_aliases(tmp_path, 100, MIB // 4, used=100)).to("singa")
    (weight,), result = model.parameters(), model(torch.zeros(1, device="singa"))
    result.sum().backward()
    assert result[0].item() == weight.grad[0].item() == 101


def test_shared_statistics_past_the_limit(tmp_path):
    nodes = [make_node("BatchNormalization", ["x", *"wwww"], [f"y{number}"]) for number in range(100)]
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        load(save(tmp_path, nodes, weights={"w": numpy.ones(MIB // 4, "float32")}, outputs=["y0"]))


def test_a_state_with_values_for_aliases_loads_whole(tmp_path):
    model, ones = load(save_aliases(tmp_path, 2, 100, used=0)), torch.ones(100)
    model.load_state_dict({"weights.w": 2 * ones, "weights.alias0": 2 * ones, "weights.alias1": 3 * ones})
    assert_same(model(ones, outputs=["w", "alias0", "alias1"]), [2 * ones, 2 * ones, 3 * ones])
    assert list(model.state_dict()) == ["weights.w", "weights.alias1"]


def save_names(folder, names):
    return save(folder, [make_node("Sum", ["x", *names], ["y"])], weights=dict.fromkeys(names, scales(1, 1)))


def test_keys_stay_short_in_any_script(tmp_path):
    names = ["权重" + chr(0x4E00 + number) for number in range(4000)]
    model = load(save_names(tmp_path, names))
    assert len(model.state_dict()) == 4000 and max(map(len, model.state_dict())) < 30
    assert model(torch.zeros(2)).tolist() == [4000, 4000]


def test_a_state_whose_keys_have_only_underscores_added_loads_whole(tmp_path):
    names = ["train", "a.b", "a_b", "a_b_", "__call_", *("w" + chr(0x4E00 + n) * (1 + n % 3) for n in range(60))]
    holder = torch.nn.Module()
    for number, name in enumerate(names):
        key = re.sub(r"\W", "_", name, flags=re.ASCII)
        while hasattr(holder, key):
            key += "_"
        holder.register_buffer(key, torch.full([2], float(number)))
    outer = torch.nn.Sequential(load(save_names(tmp_path, names)))
    outer.load_state_dict(holder.state_dict(prefix="0.weights."))
    assert [value[0].item() for value in outer[0](torch.zeros(2), outputs=names)] == list(range(len(names)))


def test_names_that_are_not_utf8(tmp_path):
    path = save_names(tmp_path, ["QQQQ", "ZZZZ"])
    path.write_bytes(path.read_bytes().replace(b"QQQQ", "权重".encode("gbk")).replace(b"ZZZZ", "偏置".encode("gbk")))
    assert load(path)(torch.zeros(2)).tolist() == [2, 2]


def test_a_module_that_was_pickled_without_aliases_and_subgraphs(tmp_path):
    model = load(save_names(tmp_path, ["w"]))
    del model._aliases, model._steps[0].subgraphs
    pickled = pickle.dumps(model, protocol=2).replace(b"onnx._graph\nStep", b"onnx._model\nStep")
    assert b"_graph" not in pickled and pickle.loads(pickled)(torch.ones(2)).tolist() == [2, 2]
