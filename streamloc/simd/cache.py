"""The disk cache of compiled kernels.

numba invalidates a cached kernel only if the kernel's own file changes, not if a file that it calls into does.
The cache directory is therefore named after a hash of all kernel sources.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from platformdirs import user_cache_path

from streamloc.simd.cache_files import KernelCache

MAX_UNUSED_AGE_S = 30 * 24 * 3600  # another version's cache is removed once it has been unused for this long

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_KERNEL_PACKAGES = (
    "core",
    "simd",
    "psf",
    "noise",
    "backends",
    "detection",
    "estimators",
    "localization/multi_emitter",
    "deconvolution",
    "analysis",
    "render",
)


def list_kernel_sources() -> list[Path]:
    """Return the files whose content is part of the cache key."""
    return [source for package in _KERNEL_PACKAGES for source in sorted((_PACKAGE_DIRECTORY / package).rglob("*.py"))]


def _compute_cache_directory() -> Path:
    hasher = hashlib.sha256(repr((_PACKAGE_DIRECTORY, numba.__version__, numba.config.BOUNDSCHECK)).encode())
    for source in list_kernel_sources():
        hasher.update(source.read_bytes())
    return Path(numba.config.CACHE_DIR or user_cache_path("streamloc", appauthor=False), hasher.hexdigest()[:16])


def prune_unused_caches(cache_directory: Path) -> None:
    """Record that `cache_directory` is in use, and remove its siblings that exceed `MAX_UNUSED_AGE_S`."""
    with suppress(OSError):  # it does not exist yet, or another process is pruning too
        os.utime(cache_directory)
        for sibling in cache_directory.parent.glob("[0-9a-f]" * len(cache_directory.name)):
            if time.time() - sibling.stat().st_mtime > MAX_UNUSED_AGE_S:
                shutil.rmtree(sibling)


_CACHE_DIRECTORY = _compute_cache_directory()
if not numba.config.CACHE_DIR:  # the user's own directory may hold other data
    prune_unused_caches(_CACHE_DIRECTORY)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, to run without the GIL, and cache the result on disk.

    A kernel cannot allocate: it writes to arrays that its caller allocated.
    """
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE_DIRECTORY)
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
        compiled._cache = KernelCache(function)
        return cast(Function, compiled)
    finally:
        numba.config.CACHE_DIR = previous_directory


def is_cache_empty() -> bool:
    """Return True if no kernel is cached yet, in which case the first analysis must wait for compilation."""
    return not any(_CACHE_DIRECTORY.rglob("*.nbc"))
