"""Why a workflow is not served."""

from accel.errors import UnsupportedError


class NotServable(UnsupportedError):
    """The workflow is not a loop that feeds one decoder a prompt and then one token a trip."""
