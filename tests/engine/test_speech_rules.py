"""The loop's rules for a speech model's logits, against transformers' processors."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from accel.engine.loop.speech import apply_rules
from accel.engine.loop.state import ANY_LANGUAGE
from accel.package.speech import SpeechTokens
from tests.peers import require

SPEECH = SpeechTokens(
    start=11,
    end=10,
    no_timestamps=19,
    earlier_text=17,
    languages={"en": 12, "fr": 13},
    tasks={"transcribe": 14},
    suppressed=(1, 11, 12, 13, 14),
    suppressed_at_first=(3, 10),
    latest_first_timestamp=4,
)
VOCABULARY, ROWS, STEPS = 40, 64, 12
rules = jax.jit(lambda *arguments: apply_rules(SPEECH, *arguments))


def header(prompt, opening, timestamps):
    fields = {"prompt_len": len(prompt), "opening": [*opening, -1, -1, -1][:3], "timestamps": timestamps}
    return {name: np.array([value] * ROWS, np.int32) for name, value in fields.items()}


@pytest.mark.parametrize("timestamps", [False, True])
def test_random_walks_meet_the_same_bans(timestamps):
    torch, generation = require("torch"), require("transformers.generation.logits_process")
    prompt, opening = [17, 35, 11], [12, 14]  # a timestamp in the earlier text binds nothing
    begin = len(prompt) + len(opening)
    config = SimpleNamespace(no_timestamps_token_id=19, eos_token_id=10, max_initial_timestamp_index=4)
    theirs = generation.LogitsProcessorList(
        [
            generation.SuppressTokensLogitsProcessor(SPEECH.suppressed),
            generation.SuppressTokensAtBeginLogitsProcessor(SPEECH.suppressed_at_first, begin),
            *[generation.WhisperTimeStampLogitsProcessor(config, begin)] * timestamps,
        ]
    )
    random = np.random.default_rng(0)
    tokens = np.tile(np.array(prompt + opening + [39] * STEPS, np.int32), (ROWS, 1))
    for length in range(begin, begin + STEPS):
        logits = (3 * random.standard_normal((ROWS, VOCABULARY)) - np.arange(VOCABULARY) / 8).astype(np.float32)
        expected = theirs(torch.tensor(tokens[:, :length]).long(), torch.tensor(logits)).numpy()
        found = rules(header(prompt, opening, timestamps), tokens, np.full(ROWS, length), logits)
        np.testing.assert_array_equal(found, expected)
        tokens[:, length] = expected.argmax(1)


def test_the_opening_is_forced_but_for_the_choice_of_a_language():
    tokens, logits = np.full((ROWS, 8), 11, np.int32), np.zeros((ROWS, VOCABULARY), np.float32)
    for length, allowed in enumerate([[12, 13], [14], [19]], 1):
        found = rules(header([11], [ANY_LANGUAGE, 14, 19], False), tokens, np.full(ROWS, length), logits)
        assert np.flatnonzero(found[0] == 0).tolist() == allowed
