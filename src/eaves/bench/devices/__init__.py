"""Finds and opens devices. PyTorch and PyOpenCL are imported only for a device that needs them."""

from importlib.util import find_spec
from typing import Literal

from eaves.bench.devices.base import Device
from eaves.bench.devices.cpu import Cpu

DeviceName = Literal["cpu", "numpy", "cuda", "opencl"]


def open_device(name: DeviceName) -> Device:
    """`cpu` works on tensors where PyTorch is installed, and `numpy` never does. PYOPENCL_CTX picks among OpenCL's."""
    devices = find_devices(name)
    if not devices:
        extras = {"cuda": "an NVIDIA GPU and eaves[torch,cuda]", "opencl": "an OpenCL driver and eaves[opencl]"}
        raise ValueError(f"No {name} device was found. It needs {extras[name]}.")
    if name == "opencl":
        from pyopencl import choose_devices

        from eaves.bench.devices.opencl import OpenCl

        return OpenCl(choose_devices(interactive=False)[0])
    return devices[0]


def find_devices(name: DeviceName) -> list[Device]:
    if name == "numpy" or (name == "cpu" and not find_spec("torch")):
        return [Cpu()]
    if name == "opencl" and find_spec("pyopencl"):
        from eaves.bench.devices.opencl import OpenCl, platforms

        return [OpenCl(device) for platform in platforms() for device in platform.get_devices()]
    if name in ("cpu", "cuda") and find_spec("torch"):
        import torch

        from eaves.bench.devices.tensors import CpuTensors, Cuda

        return [CpuTensors()] if name == "cpu" else [Cuda(index) for index in range(torch.cuda.device_count())]
    return []


def find_all_devices() -> list[Device]:
    return [*find_devices("cpu"), *find_devices("cuda"), *find_devices("opencl")]
