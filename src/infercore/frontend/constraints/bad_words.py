"""Keeps strings out of an answer, however the model would cut them into tokens."""

from collections import defaultdict
from collections.abc import Sequence

from infercore.frontend.constraints.lexicon import Lexicon


class BadWords:
    """A token is banned where it would complete a word. The size of this is linear in that of the words.

    Attributes:
        always: The tokens that hold a whole word.
        reach: How many of the answer's last bytes can matter.
    """

    def __init__(self, words: Sequence[str], lexicon: Lexicon) -> None:
        spelt = {word.encode() for word in words}
        self.always = {token for word in spelt for token in lexicon.containing(word)}
        self.reach = max(map(len, spelt))
        self._cuts: dict[int, list[tuple[bytes, int]]] = defaultdict(list)  # by the byte before the cut
        for word in spelt:
            for cut in range(max(len(word) - lexicon.longest, 1), len(word)):
                if lexicon.starting_with(word[cut:]):
                    self._cuts[word[cut - 1]].append((word, cut))
        self._lexicon = lexicon

    def after(self, text: bytes) -> list[int]:
        """Return the tokens that would complete a word which `text` has begun."""
        cuts = self._cuts.get(text[-1], ()) if text else ()
        endings = {word[cut:] for word, cut in cuts if text.endswith(word[:cut])}
        return [token for ending in endings for token in self._lexicon.starting_with(ending)]
