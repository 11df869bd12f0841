"""Text on either side of the model: tokenizer, chat template and stop strings."""

from accel.text.detokenizer import Detokenizer
from accel.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Detokenizer", "Tokenizer", "load_tokenizer"]
