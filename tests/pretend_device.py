"""A device that computes on the CPU, and refuses what a GPU refuses.

It refuses tensors of two devices in one operation, NumPy's view of its memory and, optionally,
float64, as Apple's GPUs do. It cannot be uninstalled, so it needs a process of its own.
"""

from collections import Counter

import torch
import transformers
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from torch.utils import backend_registration

from cd_lightning.base import devices

NAME = "pretend"
OPERATIONS = Counter()
aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy, aten.to)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def mapped(function, value):
    """Applies `function` to every tensor in nested arguments. torch's pytree is twice as slow."""
    if isinstance(value, (list, tuple)):
        return type(value)([mapped(function, each) for each in value])
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


class OnDevice(torch.Tensor):
    """A tensor that claims to be on the pretend device. Its values are in `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64 and NAME in devices.WITHOUT_FLOAT64:
            raise TypeError("This device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout
        )
        self.on_host = values
        return self

    def __repr__(self):
        return f"OnDevice({self.on_host!r})"

    def tolist(self):
        return self.on_host.tolist()

    def __reduce_ex__(self, protocol):
        return self.on_host.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kind = operation.overloadpacket
        OPERATIONS[kind.__name__] += 1
        tensors = []

        def unwrapped(tensor):
            tensors.append(tensor)
            return tensor.on_host if isinstance(tensor, cls) else tensor

        host_args = mapped(unwrapped, args)
        host_kwargs = mapped(unwrapped, kwargs)
        if kind in INDEXING and isinstance(args[0], cls):  # Indices may be on the CPU.
            tensors = [args[0], *args[2:3]]
        if kind not in COPIES and any(each.ndim and not isinstance(each, cls) for each in tensors):
            raise RuntimeError(f"{operation} got tensors of two devices.")
        stays_on_device = torch.device(kwargs.get("device") or NAME).type == NAME
        if kwargs.get("device") is not None:
            host_kwargs["device"] = "cpu"
        given = {id(each.on_host): each for each in tensors if isinstance(each, cls)}
        if kind is aten.histc:  # GPUs take integers here, and transformers' experts rely on that.
            host_args = (host_args[0].float(), *host_args[1:])
        found = operation(*host_args, **host_kwargs)
        if not stays_on_device or (kind is aten.copy_ and not isinstance(args[0], cls)):
            return found

        def wrapped(each):
            own = given.get(id(each))
            if own is None:
                return cls(each)
            if (own.shape, own.stride()) != (each.shape, each.stride()):  # Reshaped in place.
                with torch._C._DisableTorchDispatch():
                    own.data = cls(each)
            return own

        return mapped(wrapped, found)


class _Module(backend_registration._DummyBackendModule):
    def empty_cache(self):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.empty(0)

    def set_rng_state(self, state, device=None):
        pass


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def parse_devices(devices):
        return 1

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)]


def install(has_float64):
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    if not has_float64:
        devices.WITHOUT_FLOAT64 += (NAME,)
    AcceleratorRegistry.register(NAME, _Accelerator)
    # Lets `model.to` turn the weights into `OnDevice` tensors.
    torch.__future__.set_swap_module_params_on_conversion(True)

    @torch.library.impl("aten::empty.memory_format", "PrivateUse1")
    def empty(size, dtype=None, **_):
        return OnDevice(torch.empty(size, dtype=dtype))

    @torch.library.impl("aten::empty_strided", "PrivateUse1")
    def empty_strided(size, stride, dtype=None, **_):
        return OnDevice(torch.empty_strided(size, stride, dtype=dtype))

    @torch.library.impl("aten::_copy_from", "PrivateUse1")
    def copy(source, target, non_blocking=False):
        getattr(target, "on_host", target).copy_(getattr(source, "on_host", source))
        return target

    load = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, *arguments, device_map, **options):
        """Loads on the CPU and then moves, since transformers knows no pretend device."""
        model, report = load(kind, *arguments, **options)
        return model.to(device_map[""]), report

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
