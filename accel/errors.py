"""Errors that a user can cause. Each message names the file, the place in it and the cause."""


class AccelError(Exception):
    """Base of every error that comes from input rather than from a fault in accel."""


class PackageError(AccelError):
    """A model, manifest, tokenizer or checkpoint is missing, damaged or inconsistent."""


class UnsupportedError(AccelError):
    """Valid input that needs an operator, attribute, architecture or option that accel lacks."""


class RequestError(AccelError, ValueError):
    """A prompt, an input tensor or a setting cannot be served."""
