"""Run a command's jobs, one for each input. A batch continues after a failure, has a summary, and can be resumed."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from streamloc.cli.console import print_line
from streamloc.cli.paths import create_parent_directories
from streamloc.core.errors import InputError, StreamlocError
from streamloc.export.exporter import check_distinct_paths, check_outputs
from streamloc.io.batch_summary import BatchSummary, JobRecord, SummaryRow, decode_path, stat_files

SUMMARY_SUFFIX = "_summary.csv"


@dataclass(frozen=True)
class Job:
    name: str  # identifies the input in messages and in the summary
    inputs: Sequence[Path]
    files: Sequence[Path]  # all that it writes
    settings: object  # JSON values of everything besides `inputs` that determines the result
    run: Callable[[bool], SummaryRow]  # the argument is whether to overwrite `files`

    def compute_checksum(self) -> str:
        """Hash the sizes and times of the inputs, which are too large to read again."""
        inputs = [(file.name, *stamp) for file in self.inputs for stamp in stat_files([file]).values()]
        return hashlib.sha256(json.dumps([self.settings, inputs], default=str).encode()).hexdigest()


@dataclass(frozen=True)
class InvalidInput:
    name: str
    error: StreamlocError


@dataclass(frozen=True)
class Batch:
    command: str
    input_kind: str  # the placeholder of an input's name in `templates`: "movie" or "table"
    templates: Sequence[str]  # of the outputs
    summary_path: Path | None
    overwrite: bool
    has_default_outputs: bool = False  # then the placeholders do not ask for a batch

    def run_jobs(self, entries: Sequence[Job | InvalidInput]) -> None:
        """Check all outputs, so that an unattended batch fails at its start, and run each job that is not done.

        Raise `StreamlocError` at the end if any input failed.
        """
        jobs = [entry for entry in entries if isinstance(entry, Job)]
        invalid_inputs = [entry for entry in entries if isinstance(entry, InvalidInput)]
        if not jobs and len({str(entry.error) for entry in invalid_inputs}) == 1:
            raise invalid_inputs[0].error
        for entry in invalid_inputs:
            print_line(f"Error: {entry.error}", err=True)
        files, inputs = [file for job in jobs for file in job.files], [file for job in jobs for file in job.inputs]
        advice = f"put {{{self.input_kind}}} in --output, and {{folder}} too if {self.input_kind}s share a name"
        check_distinct_paths(files, advice)
        create_parent_directories(files)
        has_placeholder = not self.has_default_outputs and any("{" in template for template in self.templates)
        if len(entries) == 1 and not self.summary_path and not has_placeholder:
            check_outputs(files, self.overwrite, inputs)
            jobs[0].run(self.overwrite)
            return
        failed_names = self._run_batch(entries, files, inputs) if jobs else [entry.name for entry in entries]
        if failed_names:
            count_text = f"{len(failed_names)} of {len(entries)} {self.input_kind}s"
            raise StreamlocError(f"{count_text} failed: {', '.join(failed_names)}")

    def _run_batch(self, entries: Sequence[Job | InvalidInput], files: list[Path], inputs: list[Path]) -> list[str]:
        """Return the names of the inputs that failed."""
        path = self.summary_path or self._get_output_directory() / f"{self.command}{SUMMARY_SUFFIX}"
        create_parent_directories([path])
        summary = BatchSummary(path, self.overwrite)
        check_distinct_paths([*files, *summary.files])
        for file in summary.files:
            if file.exists() and any(map(file.samefile, inputs)):
                raise InputError(f"the summary {file} is also an input: pass another name to --summary")
        pending_jobs, failed_names = [], []
        for entry in entries:
            name = decode_path(entry.name)
            record = summary.records.get(name) or JobRecord(input=name, status="pending")
            if isinstance(entry, InvalidInput):
                error: StreamlocError | None = entry.error
            elif not self.overwrite and _is_done(entry, record):
                print_line(f"Skipping {name}, which is done")
                continue
            elif error := self._find_output_error(entry, record, inputs):
                print_line(f"Error: {error}", err=True)
            else:
                pending_jobs.append(entry)
            if error:
                failed_names.append(name)
            # The record of an earlier result stays, since its files do.
            if record.status != "done":
                status = {"status": "failed" if error else "pending", "error": decode_path(str(error or ""))}
                summary.records[name] = record.model_copy(update=status)
        for number, job in enumerate(pending_jobs, 1):
            print_line()
            print_line(f"{self.input_kind.capitalize()} {number} of {len(pending_jobs)}: {job.name}")
            if not _run_and_record(job, summary, self.overwrite):
                failed_names.append(job.name)
        summary.write()
        print_line(f"Summary:  {path}")
        return failed_names

    def _find_output_error(self, job: Job, record: JobRecord, inputs: list[Path]) -> StreamlocError | None:
        try:
            own_files = _list_own_files(job, record)
            check_outputs(own_files, True, inputs)
            check_outputs([file for file in job.files if file not in own_files], self.overwrite, inputs)
        except StreamlocError as error:
            return error
        return None

    def _get_output_directory(self) -> Path:
        """Return the directory of the first output, above any placeholder."""
        parts = Path(self.templates[0]).parent.parts if self.templates else ()
        return Path(*takewhile(lambda part: "{" not in part, parts))


def _is_done(job: Job, record: JobRecord) -> bool:
    has_outputs = all(decode_path(file) in record.files and os.path.isfile(file) for file in job.files)  # noqa: PTH113 (a bad name is reported later)
    return record.status == "done" and record.checksum == job.compute_checksum() and has_outputs


def _list_own_files(job: Job, record: JobRecord) -> list[Path]:
    """Return the outputs that an earlier attempt with the same input and settings wrote, and that are unmodified."""
    if record.checksum != job.compute_checksum():
        return []
    return [file for file in job.files if (stamps := stat_files([file])) and stamps.items() <= record.files.items()]


def _run_and_record(job: Job, summary: BatchSummary, overwrite: bool) -> bool:
    """Run `job`, and return whether it succeeded. Its record is written even if the command is interrupted."""
    name, checksum, initial_stamps = decode_path(job.name), job.compute_checksum(), stat_files(job.files)
    own_files = _list_own_files(job, summary.records[name])
    record = JobRecord(input=name, status="pending", checksum=checksum)
    try:
        check_outputs([file for file in job.files if file not in own_files], overwrite)  # it may exist by now
        record = record.model_copy(update={"status": "done", "results": job.run(overwrite or bool(own_files))})
    except StreamlocError as error:
        print_line(f"Error: {error}", err=True)
        record = record.model_copy(update={"status": "failed", "error": decode_path(str(error))})
    finally:
        written = dict(stat_files(job.files).items() - initial_stamps.items()) | stat_files(own_files)
        summary.records[name] = record.model_copy(update={"files": written})
        try:
            summary.write()
        except StreamlocError as error:  # it is written again after the next job
            print_line(f"Warning: {error}", err=True)
    return record.status == "done"
