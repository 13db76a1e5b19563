"""The class of every command, which rejects a flag that is repeated but takes one value."""

from collections import Counter
from typing import Any, override

from typer.core import TyperCommand, TyperOption


class StrictCommand(TyperCommand):
    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and isinstance(parameter, TyperOption) and not parameter.multiple:
                flag = " or ".join([*parameter.opts, *parameter.secondary_opts])
                ctx.fail(f"{flag} is given {count} times, but takes one value: keep one, or run the command for each")
        return super().parse_args(ctx, args)
