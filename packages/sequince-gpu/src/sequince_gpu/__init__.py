"""The CUDA back end of Sequince. Importing it needs neither CuPy nor a GPU."""

from sequince_gpu.batching import batched
from sequince_gpu.errors import NoDeviceError, TranslationError
from sequince_gpu.runtime import to_cuda

__all__ = ["NoDeviceError", "TranslationError", "batched", "to_cuda"]
