"""The ways to run a session: plainly, with OrtValues for bfloat16, or bound to a GPU."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto

from ...errors import BenchError
from ...measure.targets import Step
from ..base import Transfers
from . import sessions
from .feeds import Feed


def _is_bfloat16(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.name == "bfloat16"


def _to_ort_value(array: np.ndarray) -> Any:
    if _is_bfloat16(array):
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def create_unbound_step(session: Any, feed: Feed, outputs: list[str] | None = None) -> Step:
    if any("bfloat16" in value.type for value in (*session.get_inputs(), *session.get_outputs())):
        return partial(
            session.run_with_ort_values, outputs, {name: _to_ort_value(array) for name, array in feed.items()}
        )
    return partial(session.run, outputs, feed)


def to_arrays(output: Any) -> Any:
    """A step's result as the user expects it. NumPy cannot hold bfloat16, so those stay OrtValues."""
    values = output.get_outputs() if isinstance(output, ort.IOBinding) else output
    return [v.numpy() if isinstance(v, ort.OrtValue) and "bfloat16" not in v.data_type() else v for v in values]


class BoundCall:
    """A call with inputs and outputs on the device, which is the boundary that torch is timed at."""

    def __init__(self, session: Any, feed: Feed, device: str, *, fixed_outputs: bool = False) -> None:
        kind, _, index = device.partition(":")
        self._session = session
        self._place = kind, int(index or 0)
        self._fixed_outputs = fixed_outputs
        self._outputs = [value.name for value in session.get_outputs()]
        self.binding = session.io_binding()
        self._inputs = []
        for name, array in feed.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind in "OUS":
                raise BenchError(
                    f'the input {name} is not a numeric tensor, so it cannot be on {device}: use timing_basis="total"'
                )
            sessions.set_bound_array(self.binding, name, array)
            if _is_bfloat16(array):
                value = ort.OrtValue.ortvalue_from_numpy(array.view(np.uint16), *self._place)
                self.binding.bind_input(name, *self._place, TensorProto.BFLOAT16, array.shape, value.data_ptr())
                array = array.view(np.uint16)
            else:
                value = ort.OrtValue.ortvalue_from_numpy(array, *self._place)
                self.binding.bind_ortvalue_input(name, value)
            self._inputs.append((value, array))
        self.binding.synchronize_inputs()
        self._bind_outputs()

    def _bind_outputs(self) -> None:
        for name in self._outputs:
            self.binding.bind_output(name, *self._place)

    def __call__(self, run_options: Any = None) -> Any:
        # A binding keeps its outputs, whose shapes may change. A CUDA graph needs them where they are.
        if not self._fixed_outputs:
            self._bind_outputs()
        self._session.run_with_iobinding(self.binding, run_options)
        self.binding.synchronize_outputs()
        return self.binding

    def _upload_inputs(self) -> None:
        for value, array in self._inputs:
            value.update_inplace(array)
        self.binding.synchronize_inputs()

    def get_transfers(self) -> Transfers:
        return Transfers(self._upload_inputs, lambda _: self(), to_arrays)
