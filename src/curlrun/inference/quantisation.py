"""Dynamic 8-bit quantisation of an exported graph.

Each token's activations have their own scale. With one scale for a batch, as in onnxruntime's quantiser, a few outlier
tokens would take the precision of all the others, and a text's label would depend on the other texts of its batch.
"""

from pathlib import Path
from typing import Any

import numpy as np

from curlrun.errors import ParameterError, import_optional_dependency

MAX_TABLE_LEVEL = 127
# An x86 CPU without VNNI adds two adjacent products in 16 bits, which saturate if all four factors are large.
MAX_WEIGHT_LEVEL = 112
CONSTANTS = {
    "int8.step": np.array(1 / 127, np.float32),
    "int8.zero_point": np.array(128, np.uint8),
    "int8.epsilon": np.array(1e-12, np.float32),
    "int8.last_axis": np.array([-1]),
}


def quantise_graph(path: Path) -> None:
    """Rewrite the ONNX file `path` with 8-bit embedding tables and transformer layers. The head stays in float32."""
    onnx = import_optional_dependency("onnx", "onnx")
    model = onnx.load(path)
    graph = model.graph
    tensors: dict[str, Any] = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    tensors |= CONSTANTS
    matrix_names = {name for name, array in tensors.items() if array.ndim == 2 and array.dtype == np.float32}
    sequence_names = {value.name for value in graph.value_info if len(value.type.tensor_type.shape.dim) > 2}
    nodes: dict[str, Any] = {}  # by output, so that the layers with one input share its quantisation
    for node in graph.node:
        replacements = [node]
        if node.op_type == "Gather" and node.input[0] in matrix_names and _is_row_lookup(node):
            replacements = _quantise_lookup(onnx.helper.make_node, tensors, *node.input, *node.output)
        elif node.op_type == "MatMul" and node.input[0] in sequence_names and node.input[1] in matrix_names:
            replacements = _quantise_product(onnx.helper.make_node, tensors, *node.input, *node.output)
        nodes |= {replacement.output[0]: replacement for replacement in replacements}
    if len(nodes) == len(graph.node):
        raise ParameterError("int8", True, "requires a transformer or word vectors; this classifier has neither.")
    used_names = {name for node in nodes.values() for name in node.input}
    initializers = [onnx.numpy_helper.from_array(tensors[name], name) for name in tensors if name in used_names]
    graph.CopyFrom(onnx.helper.make_graph(nodes.values(), graph.name, graph.input, graph.output, initializers))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)


def _is_row_lookup(node: Any) -> bool:
    return not any(attribute.name == "axis" and attribute.i for attribute in node.attribute)


def _quantise_matrix(matrix: np.ndarray, axis: int, max_level: int) -> tuple[np.ndarray, np.ndarray]:
    """Return integers, and the scales whose product with them approximates `matrix`. A scale applies along `axis`."""
    scales = np.abs(matrix).max(axis, keepdims=True).clip(1e-12) / max_level
    return (matrix / scales).round().astype(np.int8), scales


def _quantise_lookup(make_node: Any, tensors: dict[str, np.ndarray], table: str, ids: str, output: str) -> list[Any]:
    """Return the nodes that compute `output` = `table`[`ids`], and add their constants to `tensors`."""
    tensors[f"{table}.int8"], tensors[f"{table}.scales"] = _quantise_matrix(tensors[table], 1, MAX_TABLE_LEVEL)
    return [
        make_node("Gather", [f"{table}.int8", ids], [f"{output}.int8"]),
        make_node("Gather", [f"{table}.scales", ids], [f"{output}.scales"]),
        make_node("Cast", [f"{output}.int8"], [f"{output}.unscaled"], to=1),  # to float32
        make_node("Mul", [f"{output}.unscaled", f"{output}.scales"], [output]),
    ]


def _quantise_product(make_node: Any, tensors: dict[str, np.ndarray], x: str, weights: str, output: str) -> list[Any]:
    """Return the nodes that compute `output` = `x` @ `weights`, and add their constants to `tensors`."""
    tensors[f"{weights}.int8"], scales = _quantise_matrix(tensors[weights], 0, MAX_WEIGHT_LEVEL)
    tensors[f"{weights}.scales"] = scales[0]
    product_inputs = [f"{x}.uint8", f"{weights}.int8", "int8.step", f"{weights}.scales", "int8.zero_point"]
    return [
        make_node("Abs", [x], [f"{x}.abs"]),
        make_node("ReduceMax", [f"{x}.abs", "int8.last_axis"], [f"{x}.max"]),
        make_node("Add", [f"{x}.max", "int8.epsilon"], [f"{x}.range"]),
        make_node("Div", [x, f"{x}.range"], [f"{x}.normalised"]),
        make_node("QuantizeLinear", [f"{x}.normalised", "int8.step", "int8.zero_point"], [f"{x}.uint8"]),
        make_node("MatMulIntegerToFloat", product_inputs, [f"{output}.normalised_product"], domain="com.microsoft"),
        make_node("Mul", [f"{output}.normalised_product", f"{x}.range"], [output]),
    ]
