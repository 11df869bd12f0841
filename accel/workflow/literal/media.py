"""The adapters that run on the host before any step: image and audio preprocessing."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from accel.errors import UnsupportedError
from accel.package.manifest import Adapter, Invoke, Manifest, Workflow
from accel.package.validation import ROOT
from accel.workflow.literal.audio import AudioProcessor
from accel.workflow.literal.images import ImageProcessor

Processor = Callable[[np.ndarray, str], dict[str, np.ndarray]]

_PROCESSORS: Mapping[str, Callable[[Manifest], Processor]] = {
    "onnx-genai.audio-preprocess": AudioProcessor,
    "onnx-genai.image-preprocess": ImageProcessor,
}


def prepares_media(workflow: Workflow, step: Invoke) -> bool:
    implementation = workflow.components[step.component].implementation
    return isinstance(implementation, Adapter) and implementation.abi in _PROCESSORS


class MediaStep:
    """One invoke of a preprocessing adapter, found at `path`."""

    def __init__(self, manifest: Manifest, path: str, step: Invoke) -> None:
        adapter = manifest.workflow.components[step.component].implementation
        assert isinstance(adapter, Adapter)
        self._processor = _PROCESSORS[adapter.abi](manifest)
        self._step = step
        self.input = step.inputs.get("encoded", "")
        if self.input not in manifest.workflow.inputs:
            raise UnsupportedError(
                f"{manifest.source}: {path}.inputs.encoded: images and audio are prepared before the workflow starts, "
                "so this must be one of its inputs"
            )

    def values(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each tensor that it makes from the workflow's inputs, under the name of its value."""
        return {self._step.outputs[port]: array for port, array in self(inputs[self.input]).items()}

    def __call__(self, encoded: np.ndarray) -> dict[str, np.ndarray]:
        """The tensor of each output port. A program names its outputs as the workflow's values, or as the ports."""
        tensors = self._processor(encoded, f"{ROOT}.inputs.{self.input}")
        names = {port: value if value in tensors else port for port, value in self._step.outputs.items()}
        return {port: tensors[name] for port, name in names.items() if name in tensors}
