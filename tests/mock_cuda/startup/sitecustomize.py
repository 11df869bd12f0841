"""Puts a Python process on the mock. Python runs this file at its start, since the folder is on PYTHONPATH."""

import ctypes
import importlib.machinery
import os
import sys


class GpuIsVisible:
    """An import hook. JAX starts CUDA only if one of a list of device files exists, so this adds one that does."""

    def find_spec(self, name, path, target=None):
        if name != "jax._src.hardware_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_extend(module):
            execute(module)
            module._NVIDIA_GPU_DEVICES.append(os.devnull)

        spec.loader.exec_module = execute_and_extend
        return spec


if "MOCK_CUDA_LIBRARIES" in os.environ:
    # Each name is loaded now, so that it means the mock even if JAX later loads a real library by its path.
    for library in os.environ["MOCK_CUDA_LIBRARIES"].split():
        ctypes.CDLL(library)
    sys.meta_path.insert(0, GpuIsVisible())
