import os
import re
import subprocess
import sys
from pathlib import Path

import streamloc
from streamloc.simd.cache import list_kernel_sources, prune_unused_caches

# With one argument, the script sees an empty cache index, as two processes do that read it before either has written.
SCRIPT = """
import sys
import numpy as np
from numba.core.caching import IndexDataCacheFile
from streamloc.simd import kernel

@kernel
def double_first(values):
    values[0] *= 2

if len(sys.argv) == 2:
    IndexDataCacheFile._load_index = lambda self: {}
for dtype in sys.argv[1:]:
    double_first(values := np.full(1, 3, dtype))
    print(values[0])
print(sum(double_first.stats.cache_hits.values()), "scipy.linalg" in sys.modules)
"""


def test_concurrent_compilations_do_not_collide_and_load_without_the_compiler(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for dtypes in (["int16"], ["float64"], ["int16", "float64"]):
        output = subprocess.check_output([sys.executable, script, *dtypes], env=environment, text=True)
    assert output.split() == ["6", "6.0", "2", "False"]


def test_cache_key_covers_every_file_that_defines_compiled_code():
    decorator = re.compile(r"^@(kernel|inlined|specialized|kernel_protocol|intrinsic)\b|^@overload\(", re.MULTILINE)
    package_directory = Path(streamloc.__file__).parent
    kernel_sources = {path for path in package_directory.rglob("*.py") if decorator.search(path.read_text("utf-8"))}
    assert len(kernel_sources) > 50
    assert kernel_sources <= set(list_kernel_sources())


def test_only_long_unused_caches_of_other_versions_are_pruned(tmp_path):
    current, recent, unused, unrelated = (tmp_path / name for name in ("a" * 16, "b" * 16, "c" * 16, "notes"))
    for directory in (current, recent, unused, unrelated):
        (directory / "kernels").mkdir(parents=True)
        if directory != recent:
            os.utime(directory, (0, 0))
    prune_unused_caches(current)
    assert set(tmp_path.iterdir()) == {current, recent, unrelated}
