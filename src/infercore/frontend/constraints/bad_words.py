"""Keeps strings out of an answer, however the model would cut them into tokens."""

from collections import defaultdict
from collections.abc import Sequence

from infercore.frontend.constraints.lexicon import Lexicon


class BadWords:
    """A token is banned where it would complete a word.

    Attributes:
        always: The tokens that hold a whole word.
        reach: How many of the answer's last bytes can matter.
    """

    def __init__(self, words: Sequence[str], lexicon: Lexicon) -> None:
        spelt = {word.encode() for word in words}
        self.always = [token for word in spelt for token in lexicon.containing(word)]
        self.reach = max(map(len, spelt))
        self._endings: dict[bytes, list[bytes]] = defaultdict(list)
        for word in spelt:
            for cut in range(1, len(word)):
                self._endings[word[:cut]].append(word[cut:])
        self._lexicon = lexicon

    def after(self, text: bytes) -> list[int]:
        """Return the tokens that would complete a word which `text` has begun."""
        endings = {ending for start in range(len(text)) for ending in self._endings.get(text[start:], ())}
        return [token for ending in endings for token in self._lexicon.starting_with(ending)]
