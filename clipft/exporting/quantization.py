"""int8 weights for the matrix products of an ONNX picture tower. Their inputs are rounded as it runs."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.onnx_model import ONNXModel

from clipft.util import allocator

_USUAL_CHANNELS = 0.9


def quantize(path: Path, examples: np.ndarray) -> None:
    peaks = _input_peaks(path, examples)
    allocator.release_memory()
    model, weights = onnx.load(path), path.with_suffix(".onnx.data")
    _tame_outliers(model.graph, peaks)
    _scale_each_token(model.graph)
    ONNXModel(model).topological_sort()
    del model.graph.value_info[:]  # the quantizer transposes some weights, and then trips on their shapes
    weights.unlink()
    # Without VNNI, onnxruntime adds the products of signed weights in 16 bits, where they can overflow.
    quantize_dynamic(
        model, path, ["MatMul"], per_channel=True, weight_type=QuantType.QUInt8, use_external_data_format=True
    )
    shutil.copymode(path, weights)  # onnx lets only the owner read it


def _products(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Of an activation and a weight matrix that nothing else uses."""
    uses = Counter(name for node in graph.node for name in node.input)
    matrices = {each.name for each in graph.initializer if len(each.dims) == 2 and uses[each.name] == 1}
    return [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in matrices]


def _input_peaks(path: Path, examples: np.ndarray) -> dict[str, np.ndarray]:
    """For the input of each product, the largest size that each channel takes."""
    model, probe = onnx.load(path, load_external_data=False), path.with_name("probe.onnx")
    peaks = {node.input[0]: np.zeros(1, np.float32) for node in _products(model.graph)}
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, peaks))
    probe.write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession(probe, providers=["CPUExecutionProvider"])
    for example in examples if peaks else ():
        for name, values in zip(
            peaks, session.run(list(peaks), {"pixel_values": example[None]}), strict=True
        ):
            peaks[name] = np.maximum(peaks[name], abs(values).reshape(-1, values.shape[-1]).max(0))
    probe.unlink()
    return peaks


def _tame_outliers(graph: onnx.GraphProto, peaks: dict[str, np.ndarray]) -> None:
    """An input has one scale, so a few huge channels leave few levels for the rest.

    Half of their excess moves into the weights, as in SmoothQuant. On SigLIP this cuts the error to a third.
    """
    weights, factors = {each.name: each for each in graph.initializer}, {}
    for node in _products(graph):
        name, weight = node.input[0], weights[node.input[1]]
        if name not in factors:
            usual = np.quantile(peaks[name], _USUAL_CHANNELS) or np.inf
            factors[name] = np.sqrt(np.maximum(peaks[name] / usual, 1)).astype(np.float32)
            graph.initializer.append(numpy_helper.from_array(1 / factors[name], f"{name}_shrinking"))
            graph.node.append(helper.make_node("Mul", [name, f"{name}_shrinking"], [f"{name}_tamed"]))
        weight.raw_data = (numpy_helper.to_array(weight) * factors[name][:, None]).tobytes()
        node.input[0] = f"{name}_tamed"


def _scale_each_token(graph: onnx.GraphProto) -> None:
    """Every token is brought to one size for a product, so that the largest do not take all the levels."""
    graph.initializer.append(numpy_helper.from_array(np.array([-1]), "last_axis"))
    graph.initializer.append(numpy_helper.from_array(np.array(1e-12, np.float32), "least_size"))
    products = _products(graph)
    for name in dict.fromkeys(node.input[0] for node in products):
        graph.node.append(helper.make_node("Abs", [name], [f"{name}_abs"]))
        graph.node.append(helper.make_node("ReduceMax", [f"{name}_abs", "last_axis"], [f"{name}_peak"]))
        graph.node.append(helper.make_node("Max", [f"{name}_peak", "least_size"], [f"{name}_size"]))
        graph.node.append(helper.make_node("Div", [name, f"{name}_size"], [f"{name}_even"]))
    for node in products:
        name, result = node.input[0], node.output[0]
        node.input[0], node.output[0] = f"{name}_even", f"{result}_scaled"
        graph.node.append(helper.make_node("Mul", [f"{result}_scaled", f"{name}_size"], [result]))
