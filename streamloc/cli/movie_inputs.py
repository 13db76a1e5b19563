"""Open the movies that `localize` is given: one for each recording, or for each of its positions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from streamloc.cli.batch import InvalidInput
from streamloc.cli.paths import expand_wildcards, substitute_names, to_file_name
from streamloc.core.errors import InputError, StreamlocError
from streamloc.io.movies import Movie, MovieChoice, open_movie
from streamloc.io.movies.axes import ALL
from streamloc.io.movies.series import list_axis_choices


@dataclass(frozen=True)
class MovieInput:
    path: Path
    choice: MovieChoice
    position: str  # its label under `--position all`, if the recording has several
    movies: list[Movie]  # one, or the slices to join

    @property
    def name(self) -> str:
        return _format_name(self.path, self.choice, self.position)

    def expand_outputs(self, templates: Sequence[str]) -> list[Path]:
        """Substitute the placeholders. In a template without `{position}`, `{movie}` includes the position's label."""
        path, label = self.path.resolve(), to_file_name(self.position)
        stem = (path.name.removesuffix(".zarr") if path.is_dir() else path.stem).removesuffix(".ome")
        names = {"folder": path.parent.name, "position": label or to_file_name(self.choice.position or "0")}
        return [
            substitute_names(
                template, names | {"movie": f"{stem}_{label}" if label and "{position}" not in template else stem}
            )
            for template in templates
        ]


def _format_name(path: Path, choice: MovieChoice, position: str) -> str:
    selection = {"channel": choice.channel, "position": position or choice.position, "slice": choice.slice}
    return ", ".join([str(path), *(f"{axis} {value}" for axis, value in selection.items() if value is not None)])


def iter_movie_inputs(
    arguments: Sequence[Path], choice: MovieChoice, join_slices: bool, exit_stack: ExitStack
) -> Iterator[MovieInput | InvalidInput]:
    """Yield each movie once, even if `arguments` names several of its parts."""
    seen_paths: set[Path] = set()
    for path in expand_wildcards(arguments):
        if path.resolve() in seen_paths:
            continue
        try:
            choices = list_axis_choices(path, choice, "position") if choice.position == ALL else {}
        except StreamlocError as error:
            yield InvalidInput(str(path), error)
            continue
        default_choice = choice.model_copy(update={"position": None}) if choice.position == ALL else choice
        recording_path, opened_paths = path if path.is_dir() else None, set[Path]()
        for label, position_choice in (choices or {"": default_choice}).items():
            try:
                movies = _open_movies(path, position_choice, join_slices, exit_stack)
            except StreamlocError as error:
                yield InvalidInput(_format_name(recording_path or path, position_choice, label), error)
                continue
            if movies[0].files[0].resolve() not in seen_paths:
                opened_paths.update(file.resolve() for movie in movies for file in movie.files)
                recording_path = recording_path or movies[0].files[0]
                yield MovieInput(recording_path, position_choice, label, movies)
        seen_paths |= opened_paths


def _open_movies(path: Path, choice: MovieChoice, join_slices: bool, exit_stack: ExitStack) -> list[Movie]:
    choices = list(list_axis_choices(path, choice, "slice").values()) if join_slices else [choice]
    if not choices:
        raise InputError(f"{path} has no z slices to join: omit --join-slices")
    return [exit_stack.enter_context(open_movie(path, each)) for each in choices]
