"""A command that is terminated removes its partial files."""

import signal
import subprocess
import sys

import pytest

# The command runs until its output is written, and then waits in place of the sync.
BLOCKING_SCRIPT = """
import os, time, streamloc.cli
os.fsync = lambda descriptor: print("syncing", flush=True) or [time.sleep(0.1) for _ in range(600)]
streamloc.cli.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows terminates a process without a signal")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_terminated_export_leaves_no_file(server, blinking_movie, tmp_path, signal_name):
    run_directory = server.analyzer.get_run(server.record_run(blinking_movie)).directory
    (output_directory := tmp_path / "output").mkdir()
    script = f"import signal; signal.signal(signal.{signal_name}, signal.SIG_DFL)\n{BLOCKING_SCRIPT}"  # undo `nohup`
    arguments = [sys.executable, "-c", script, "export", run_directory, "--no-drift", "-o", output_directory / "t.csv"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "syncing\n"
        assert len(list(output_directory.glob("*.part"))) == 2
        for _ in range(2):
            process.send_signal(signal_number := getattr(signal, signal_name))
    assert process.returncode in (128 + signal_number, -signal_number)  # the second signal may arrive during exit
    assert list(output_directory.iterdir()) == []
