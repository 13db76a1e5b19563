import numpy as np

import streamloc
from streamloc.bridge.embedded import ImageHook
from streamloc.simulation import SCMOS


def test_nan_frames_are_dropped_and_their_channel_continues(server, blinking_movie, caplog):
    frames = blinking_movie[:20].astype(np.float32)
    frames[[0, 7], 3, 4] = np.nan
    with ImageHook(SCMOS, to=server.analyzer.address) as hook:
        for frame_index, frame in enumerate(frames):
            hook(frame, {"Axes": {"time": frame_index}})
    (totals,) = hook.totals
    assert (totals.offered, totals.dropped, hook.errors) == (20, 2, [])
    assert streamloc.open_run(totals.folder).frames()["frame"].tolist() == [*range(1, 7), *range(8, 20)]
    assert caplog.text.count("NaN") == 1
