"""Read a directory's tables with Picasso's and locan's readers, and write the results to read.json.

Runs in the separate environment that has those packages.
"""

import json
import sys
from pathlib import Path

import locan
from picasso import io

directory = Path(sys.argv[1])
tables = {}
for name in ("2d", "3d"):
    tables[f"picasso {name}.hdf5"], info = io.load_locs(str(directory / f"{name}.hdf5"))
    tables[f"picasso {name}.csv"] = io.import_ts(str(directory / f"{name}.csv"), info[0]["Pixelsize"])[0]
    tables[f"locan {name}.csv"] = locan.load_thunderstorm_file(directory / f"{name}.csv").data
    smap = locan.load_txt_file(directory / f"{name}.smap.csv", property_mapping=locan.SMAP_KEYS)
    tables[f"locan {name}.smap.csv"] = smap.data
    io.save_locs(str(directory / f"resaved-{name}.hdf5"), tables[f"picasso {name}.hdf5"], info)
(directory / "read.json").write_text(json.dumps({name: table.to_dict("list") for name, table in tables.items()}))
