"""The base class of settings and other validated values: immutable, with finite numbers and no unknown fields."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from streamloc.core.errors import InputError


class Model(BaseModel):
    """A pydantic model that raises `InputError`, naming each invalid field, instead of `ValidationError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        if unknown := values.keys() - (fields := type(self).model_fields).keys():
            raise InputError(f"{type(self).__name__}: {min(unknown)!r} is not one of {', '.join(fields)}")
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(f"{type(self).__name__}: {format_validation_error(error)}") from None


def format_validation_error(error: ValidationError) -> str:
    """Return one "field: reason" clause for each failure in `error`, joined by semicolons."""
    return "; ".join(
        ": ".join(filter(None, (".".join(map(str, detail["loc"])), detail["msg"].removeprefix("Value error, "))))
        for detail in error.errors()
    )
