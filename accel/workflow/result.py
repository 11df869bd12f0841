"""What a run of a workflow returns, on any path."""

from collections.abc import Iterable, Mapping
from typing import Any


class Outputs(dict[str, Any]):
    """Output name to array. An output that is emitted row by row is a list, with None for a row that never emitted.

    An output that was never emitted is absent. `loop_trips` has the trips of each loop, in the order of the manifest.
    `errors` maps each row that failed on the served path to the cause.
    """

    def __init__(
        self,
        outputs: Mapping[str, Any] | None = None,
        loop_trips: Iterable[int] = (),
        errors: Iterable[str | None] = (),
    ) -> None:
        super().__init__(outputs or {})
        self.loop_trips = list(loop_trips)
        self.errors = {row: error for row, error in enumerate(errors) if error}
