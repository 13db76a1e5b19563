"""Names stay text in everything that a command prints."""

import logging
import subprocess
import sys

import pytest

from streamloc.cli import main
from streamloc.cli.console import EscapingFormatter, print_line

NAME = "µ 細胞\\a\nError: forged\r\x1b[2J\x85\u2028\u202e"
ESCAPED_NAME = r"µ 細胞\a\nError: forged\r\x1b[2J\x85\u2028\u202e"


def test_output_and_errors_escape_control_characters(capsys):
    print_line(NAME)
    with pytest.raises(SystemExit, match="1"):
        main(["evaluate", NAME, NAME])
    output, errors = capsys.readouterr()
    assert output == f"{ESCAPED_NAME}\n"
    assert errors.startswith(f"Error: {ESCAPED_NAME} ") and len(errors.splitlines()) == 1


def test_no_line_of_a_traceback_passes_for_a_log_record():
    record = logging.makeLogRecord({"msg": "run %s", "args": (NAME,), "exc_info": (OSError, OSError(NAME), None)})
    message, *traceback_lines = EscapingFormatter().format(record).splitlines()
    assert message == f"run {ESCAPED_NAME}"
    assert traceback_lines and all(line.startswith("    ") and line.isprintable() for line in traceback_lines)


def test_log_of_a_command_without_its_own_handler_is_escaped():
    code = "import atexit, logging, streamloc.cli; atexit.register(logging.getLogger('streamloc').error, 'a\\nb');"
    command = [sys.executable, "-c", f"{code} streamloc.cli.main()", "--version"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stderr == "a\\nb\n"


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "1" * 5000], ids=["nested", "digits"])
def test_pathological_settings_file_gives_a_one_line_error(value, tmp_path, capsys):
    (path := tmp_path / "settings.toml").write_text(f"threshold = {value}")
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "--settings", str(path)])
    assert capsys.readouterr().err.startswith(f"Error: {path} ")
