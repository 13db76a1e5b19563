import numpy as np

from streamloc.io.runs.laser_log import LOG_FILE, LaserLevelReader, append_events


def test_levels_are_read_from_a_growing_log_with_invalid_and_partial_lines(tmp_path):
    reader = LaserLevelReader(tmp_path)
    assert np.isnan(reader.read_fractions(np.array([0.0]))).all()
    append_events(tmp_path, [{"time_s": 2.0, "fraction": 0.5}, {"time_s": 3.0}, {"time_s": [], "fraction": "x"}])
    with (tmp_path / LOG_FILE).open("ab", buffering=0) as file:
        file.write(b'{"time_s": 6.0, "frac')
        np.testing.assert_array_equal(reader.read_fractions(np.array([1.0, 4.0])), [np.nan, 0.5])
        file.write(b'tion": 0.1}\n')
    np.testing.assert_array_equal(reader.read_fractions(np.array([5.0, 7.0])), [0.5, 0.1])
