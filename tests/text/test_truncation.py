"""Truncation, against that of the tokenizers library."""

import itertools

import pytest
import tokenizers

from accel import RequestError
from accel.text import load_tokenizer
from accel.text.truncation import STRATEGIES, Truncation, Truncator
from tests.api.text_encoders import CLS, SEP, WORDS, tokenizer, write_json

BERT = {"type": "BertProcessing", "cls": ["[CLS]", CLS], "sep": ["[SEP]", SEP]}
ROBERTA = BERT | {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
TEXTS = [" ".join(WORDS[4 : 4 + count]) for count in (0, 1, 4, 5, 9)]


def cut_by_the_library(library, text, limit, truncation, special):
    if hasattr(library, "compile"):
        library.padding, library.truncation = None, tokenizers.Truncation(limit, *truncation)
        library = library.compile()
    else:
        library.no_padding()
        library.enable_truncation(limit, strategy=truncation.strategy, direction=truncation.side)
    (encoding,) = library.encode_batch([text], add_special_tokens=special)
    return encoding.ids, encoding.type_ids


@pytest.mark.parametrize("changes", [{}, *({"post_processor": kind} for kind in (BERT, ROBERTA, None))])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(tmp_path, changes):
    write_json(tmp_path / "tokenizer.json", tokenizer() | changes)
    ours, library = load_tokenizer(tmp_path), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    truncator, compared = Truncator(ours), 0
    texts = [*TEXTS, *itertools.product(TEXTS, TEXTS)]
    truncations = itertools.starmap(Truncation, itertools.product(STRATEGIES, ("left", "right")))
    for text, limit, truncation, special in itertools.product(texts, (5, 8, 11), truncations, (True, False)):
        ((ids, types),) = ours.encode_inputs([text], special)
        if len(ids) <= limit:
            continue
        try:
            kept = truncator.kept(text, len(ids), limit, truncation, special)
        except RequestError:
            with pytest.raises(Exception, match=r"(?i)truncat"):
                cut_by_the_library(library, text, limit, truncation, special)
        else:
            wanted = cut_by_the_library(library, text, limit, truncation, special)
            assert ([ids[i] for i in kept], [types[i] for i in kept]) == wanted, (text, limit, truncation, special)
            compared += 1
    assert compared > 100


def test_a_limit_below_the_special_tokens_is_refused(tmp_path):
    write_json(tmp_path / "tokenizer.json", tokenizer())
    with pytest.raises(RequestError, match="cannot be cut to 2 tokens: it has 3 special ones"):
        Truncator(load_tokenizer(tmp_path)).kept(("cat", "dog"), 5, 2, Truncation("longest_first", "right"), True)
