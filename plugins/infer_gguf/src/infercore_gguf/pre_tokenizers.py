"""The pre-tokenizers of byte-level BPE, by the names that `tokenizer.ggml.pre` gives them.

A file holds only the name. Each entry follows the `tokenizer.json` that the name stands for.
"""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """How text is cut into the words within which tokens merge.

    Attributes:
        patterns: Each one cuts the pieces that the one before it left.
        ignore_merges: Whether a word that is a token is taken whole, even if no merges lead to it.
        add_bos: What holds if the file has no `add_bos_token`.
        nfc: Whether text is first put in Unicode's composed form, if the file has no `normalizer.nfc`.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    add_bos: bool = False
    nfc: bool = False

    def build(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_V3_CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_DEEPSEEK_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)


def _like_gpt4(number: str, letter: str = r"\p{L}") -> tuple[str]:
    return (rf"(?i:{_CONTRACTION})|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _like_gpt4o(number: str, ending: str = "") -> tuple[str]:
    """A capital letter begins a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# A name is that of the first model to have it: SmolLM3's is smaug-bpe, Phi-4's dbrx, and Phi-4-mini's gpt-4o.
_KINDS = {
    ("gpt-2", "phi-2"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(_like_gpt4(_THREE_DIGITS), ignore_merges=True, add_bos=True),
    ("smaug-bpe", "glm4", "glm5"): PreTokenizer(_like_gpt4(_THREE_DIGITS), ignore_merges=True),
    ("dbrx", "chatglm-bpe"): PreTokenizer(_like_gpt4(_THREE_DIGITS)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer(_like_gpt4(_DIGIT), nfc=True),
    # Its own tokenizer composes text too, and recent files say so. llama.cpp's vectors are for one that does not.
    ("qwen35",): PreTokenizer(_like_gpt4(_DIGIT, r"\p{L}\p{M}")),
    ("tekken", "pixtral"): PreTokenizer(_like_gpt4o(_DIGIT), ignore_merges=True, add_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer(_like_gpt4o(_THREE_DIGITS, f"(?i:{_CONTRACTION})?")),
    ("deepseek-v3",): PreTokenizer((_THREE_DIGITS, _DEEPSEEK_V3_CJK, _DEEPSEEK_V3_WORDS)),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    ("deepseek-llm",): PreTokenizer((r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_MARKS, r"\s+$", _DEEPSEEK_CJK, _DIGIT)),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names}
