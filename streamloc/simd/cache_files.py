"""A variant of numba's disk cache that is safe to share between processes and faster to load."""

import hashlib
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


class _FilePerSignature(IndexDataCacheFile):
    """Names each cache file after a hash of its signature.

    numba numbers the files through an index that it does not lock. Two processes that compile different signatures
    concurrently can get the same number, and then run each other's code.
    """

    def _get_file_name(self, key: Any) -> Any:
        hasher = hashlib.sha256(repr((key, self._source_stamp)).encode())
        return self._data_name(int(hasher.hexdigest()[:12], 16))

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._get_file_name(key), (key, data))

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            stored_key, data = self._load_data(self._get_file_name(key))
            return data if stored_key == key else None  # two different types may have the same repr


class KernelCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _FilePerSignature(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load a kernel without initializing the compiler, which imports SciPy and takes longer than a small job."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)
