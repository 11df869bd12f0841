"""Log-probabilities from onnxruntime's logits, in float64."""

import functools

import numpy as np

from tests.tiny_models import Reference

_session = functools.cache(Reference)


def logprobs_of(folder, ids):
    """(len(ids), vocabulary): the distribution after each token."""
    logits = _session(folder)(list(ids))[0].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def token_logprobs(folder, ids):
    """Of each token but the first."""
    return logprobs_of(folder, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]


def rolling_logprobs(folder, ids, window, stride):
    """Token by token: each is predicted within the first window that reaches it."""
    ends = [*range(window, len(ids) - 1, stride), len(ids) - 1]  # the last token of each window
    found = []
    for position in range(1, len(ids)):
        end = next(end for end in ends if end >= position)
        found.append(logprobs_of(folder, ids[max(end - window, 0) : position])[-1, ids[position]])
    return np.array(found)
