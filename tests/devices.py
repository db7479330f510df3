"""Pretend accelerators, named cpu:1 and cpu:2. They compute on the CPU, and are as strict about mixing as CUDA is."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
_CROSS_DEVICES = {"copy_", "grad", "backward", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
_INDEXING = {"__getitem__", "__setitem__"}


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", HOST)


def _put(result, place):
    for tensor in _tensors(result):
        if place != HOST:
            tensor.untyped_storage().place = place
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class PretendDevices(TorchFunctionMode):
    """Within it, each tensor's storage remembers which device it is meant to be on."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            return self._attribute(function, *args)
        if name in ("to", "cpu", "type_as", "as_tensor") and isinstance(args[0], torch.Tensor):
            return self._move(function, args, kwargs)
        if name in ("numpy", "__array__") and _place(args[0]) != HOST:
            raise TypeError(f"can't convert {_place(args[0])} device type tensor to numpy")
        result = function(*args, **kwargs)
        if name == "__deepcopy__":
            return _put(result, _place(args[0]))
        if name == "grad":
            return tuple(_put(each, _place(of)) for each, of in zip(result, _tensors(args[1]), strict=True))
        if name in _CROSS_DEVICES or not (_tensors(result) or name in ("equal", "allclose", "__setitem__")):
            return result
        if kwargs.get("device") is not None:
            return _put(result, torch.device(kwargs["device"]))
        return _put(result, self._common_place(name, args, kwargs))

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name == "device":
            return _place(tensor)
        return _place(tensor) == HOST if name == "is_cpu" else _put(getter(tensor), _place(tensor))

    def _move(self, function, args, kwargs):
        named = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, str | torch.device | torch.Tensor)]
        here = _place(args[0])
        there = HOST if function.__name__ == "cpu" else here
        if named:
            there = _place(named[0]) if isinstance(named[0], torch.Tensor) else torch.device(named[0])
        dtype = function(*args, **kwargs).dtype
        return _put(args[0].to(dtype, copy=there != here or kwargs.get("copy", False)), there)

    def _common_place(self, name, args, kwargs):
        tensors = _tensors((args, kwargs))
        if name in _INDEXING:  # indices may stay on the host, and a plain slice may be assigned from anywhere
            indices = _tensors(args[1])
            tensors = [args[0], *(each for each in indices if _place(each) != HOST)]
            tensors += _tensors(args[2:]) if indices else []
        places = {_place(each) for each in tensors if each.ndim or _place(each) != HOST}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {places}")
        return places.pop() if places else HOST
