"""A stand-in for CuPy's arrays on two GPUs. NumPy computes, and what CuPy refuses is refused.

The functions, their keywords and the arrays' attributes are those of the installed CuPy. As there,
an array never becomes a host array by itself or meets one in an operation, has no read-only views,
gives arrays where NumPy gives scalars, and belongs to one device.
"""

import inspect
import threading
import warnings
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import numpy as np


@cache
def real_cupy():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that it finds no CUDA toolkit.
        import cupy
        import cupy.random._generator_api
        import cupyx.jit  # noqa: F401
    return cupy


class _Context(threading.local):
    def __init__(self):
        self.devices = [0]
        self.recording = None
        """During a capture, the launches so far."""


context = _Context()


class Device:
    mem_info = 2**30, 2**31

    def __init__(self, device=None):
        self.id = context.devices[-1] if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        context.devices.append(self.id)
        return self

    def __exit__(self, *_):
        context.devices.pop()


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, memory, device=None):
        if memory.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {memory.dtype}")
        self.memory, self.device = memory, Device(device)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *operands, **keywords):
        if any(isinstance(operand, list | tuple) for operand in operands):
            raise TypeError("Unsupported type <class 'list'>")
        result = _compute(getattr(ufunc, method), *operands, **keywords)
        return keywords["out"][0] if "out" in keywords else result

    def __array_function__(self, function, _types, arguments, keywords):
        module = cupy.linalg if "linalg" in function.__module__ else cupy
        found = getattr(module, function.__name__, None)
        if found in (None, function):
            return NotImplemented
        return found(*arguments, **keywords)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real_cupy().ndarray, name):
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        found = getattr(self.memory, name)
        if name in ("item", "tolist", "tobytes"):
            return getattr(self.get(), name)
        if name in ("view", "reshape", "transpose", "squeeze", "swapaxes"):
            return lambda *shape, **keywords: ndarray(found(*shape, **keywords), self.device)
        if callable(found):
            return partial(_compute, getattr(np.ndarray, name), self)
        return ndarray(found, self.device) if isinstance(found, np.ndarray) else found

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data)

    @property
    def flags(self):
        flags = self.memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def get(self):
        assert context.recording is None, "an array was read during a capture"
        return self.memory.copy()

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if _is_advanced(parts):
            return _compute(lambda memory: memory[_as_index(parts)], self)
        whole = () if any(part is ... for part in parts) else (...,)
        return ndarray(self.memory[(*_as_index(parts), *whole)], self.device)

    def __setitem__(self, key, value):
        parts = key if isinstance(key, tuple) else (key,)
        # Only a scatter uploads its values. Slices are filled with one number, or from the device.
        if not isinstance(value, ndarray) and (_is_advanced(parts) or np.ndim(value) == 0):
            value = array(value)
        if not isinstance(value, ndarray):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        _compute(lambda memory, given: memory.__setitem__(_as_index(parts), given), self, value)

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, style):
        return format(self.get(), style)

    def __repr__(self):
        return repr(self.memory)

    def __reduce__(self):
        return array, (self.get(),)

    def __dlpack_device__(self):
        return 2, self.device.id


def _is_advanced(parts):
    return any(isinstance(part, ndarray | np.ndarray | list) for part in parts)


def _as_index(parts):
    def plain(part):
        if isinstance(part, slice):
            bounds = part.start, part.stop, part.step
            return slice(*(None if bound is None else int(bound) for bound in bounds))
        return memory_of(part) if isinstance(part, ndarray) else part

    return tuple(map(plain, parts))


def memory_of(value):
    """An operand as NumPy's."""
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(map(memory_of, value))
    if not isinstance(value, ndarray):
        return value
    if value.device != Device():
        raise ValueError(
            f"The device where the array resides ({value.device.id}) is different from the "
            f"current device ({Device().id})."
        )
    return value.memory


def _on_device(value):
    if isinstance(value, list | tuple):
        return tuple(map(_on_device, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _compute(function, *arguments, **keywords):
    assert context.recording is None, "an array was used during a capture"
    keywords = {name: memory_of(value) for name, value in keywords.items()}
    with np.errstate(all="ignore"):
        return _on_device(function(*memory_of(arguments), **keywords))


def array(values, dtype=None, copy=True, order="K"):
    """The one way in for host data, and for arrays of the other device."""
    assert context.recording is None, "an array was uploaded during a capture"
    if isinstance(values, ndarray):
        if not copy and values.device == Device() and dtype in (None, values.dtype):
            return values
        values = values.memory
    elif isinstance(values, list | tuple) and any(isinstance(part, ndarray) for part in values):
        values = memory_of(values)
    return ndarray(np.array(values, dtype, order=order))


def _empty(shape, dtype=float, order="C"):
    memory = np.empty(shape, dtype, order)
    memory.ravel("K").view(np.uint8)[...] = 0xA5  # So that an entry left unwritten shows.
    return ndarray(memory)


def _cholesky(matrix):
    """CuPy does not wait to learn whether the factorisation failed."""
    try:
        return _compute(np.linalg.cholesky, matrix)
    except np.linalg.LinAlgError:
        return matrix * np.nan


class Generator:
    """It keeps one word of its seed sequence, and belongs to the device that made it."""

    __module__ = "cupy.random._generator_api"

    def __init__(self, seed=None):
        if not isinstance(seed, np.random.SeedSequence):
            seed = np.random.SeedSequence(seed)
        self.seed = int(seed.generate_state(1, np.uint32)[0])
        self._generator, self._device = np.random.default_rng(self.seed), Device()

    def __getattr__(self, name):
        getattr(real_cupy().random._generator_api.Generator, name)
        if self._device != Device():
            raise RuntimeError("This Generator state is allocated in a different device")
        draw = getattr(self._generator, name)
        return lambda *given, **named: array(_compute(draw, *given, **named))


class Module(ModuleType):
    """What the real module offers, computed by the function of the same name in `plain`."""

    def __init__(self, name, real, plain, **own):
        super().__init__(name)
        vars(self).update(own, _real=real, _plain=plain)

    def __getattr__(self, name):
        if name == "__all__":
            return [name for name in dir(self._real()) if not name.startswith("_")]
        real, plain = getattr(self._real(), name), getattr(self._plain, name, None)
        if real is plain or not callable(plain) or isinstance(real, type):
            return real

        def function(*arguments, **keywords):
            if inspect.isfunction(real):
                _signature(real).bind(*arguments, **keywords)
            return _compute(plain, *arguments, **keywords)

        function.__name__ = name
        setattr(self, name, function)
        return function


_signature = cache(inspect.signature)

cupy = Module(
    "cupy",
    real_cupy,
    np,
    ndarray=ndarray,
    array=array,
    asarray=lambda values, dtype=None, order="K", *, copy=None: array(values, dtype, copy, order),
    asnumpy=lambda values: values.get() if isinstance(values, ndarray) else np.asarray(values),
    empty=_empty,
    from_dlpack=lambda values: values if isinstance(values, ndarray) else array(values),
    linalg=Module("cupy.linalg", lambda: real_cupy().linalg, np.linalg, cholesky=_cholesky),
    fft=Module("cupy.fft", lambda: real_cupy().fft, np.fft),
    random=Module("cupy.random", object, None, Generator=Generator, default_rng=Generator),
)
