"""Tokenises a long text from remembered parts, with the result of tokenising it whole."""

from array import array

from akv.prompt.memo import Memo
from akv.prompt.vocabulary import Vocabulary


class Encoder:
    def __init__(self, vocabulary: Vocabulary, limit_bytes: int):
        self._vocabulary = vocabulary
        self._memo: Memo[array[int]] = Memo(limit_bytes)

    def encode(self, text: str) -> list[int]:
        parts = self._vocabulary.split(text)
        known = {part: self._memo.get(part) for part in parts}
        new = [part for part, tokens in known.items() if tokens is None]
        for part, encoding in zip(new, self._vocabulary.encode_each(new), strict=True):
            known[part] = self._memo.put(part, array("I", encoding.ids), len(part) + 4 * len(encoding))
        tokens = array("I")
        for part in parts:
            tokens.extend(known[part] or ())
        return tokens.tolist()
