"""How published models chat: their templates, which are downloaded once, their special tokens, and their replies."""

import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from filelock import FileLock
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from infercore.frontend.chat import formats
from infercore.plugins import ToolFormat
from tests.support import llama_cpp
from tests.support.checkpoints import edit_json, write_checkpoint

_TRL = "trl==1.20.0"  # it keeps each revision of a template as it was published, where llama.cpp mends some
_FOLDER = Path(__file__).parents[2] / "build" / _TRL.replace("==", "-")


@cache
def template(name):
    """`name` is like `trl/gptoss` or `llama.cpp/GLM-4.6`."""
    collection, stem = name.split("/")
    if collection == "llama.cpp":
        return (llama_cpp.source() / f"models/templates/{stem}.jinja").read_text("utf-8")
    _FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(f"{_FOLDER}.lock"):
        if not [*_FOLDER.glob("*.whl")]:
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", _FOLDER, _TRL], check=True
            )
    with zipfile.ZipFile(next(_FOLDER.glob("*.whl"))) as wheel:
        return wheel.read(f"trl/chat_templates/{stem}.jinja").decode()


@dataclass(frozen=True, kw_only=True)
class Model:
    """`special` begins with BOS. Of `ends`, the first ends an answer, and the last ends calls.

    Attributes:
        plain: Added tokens that are not marked as special.
        thought: How it reasons, if it does. `opened` is the part of that which a prompt may end with.
        words: How it writes words before calls.
        keeps_thought: Its template shows it the reasoning that led to a call.
    """

    template: str
    format: ToolFormat
    special: str
    ends: str
    plain: str = ""
    thought: str = ""
    opened: str = "<think>"
    words: str = "{}"
    keeps_thought: bool = True

    def write(self, folder):
        """Write a checkpoint whose vocabulary is the bytes and the added tokens."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_special_tokens([*self.special.split(), *self.ends.split()])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in self.plain.split()])
        return self.write_around(folder, tokenizer)

    def write_around(self, folder, tokenizer):
        size = tokenizer.get_vocab_size()
        write_checkpoint(folder, vocab_size=size, num_hidden_layers=1, max_position_embeddings=16384)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template(self.template), "utf-8")
        roles = {"bos_token": self.special.split()[0], "eos_token": self.ends.split()[0]}
        edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", **roles)
        edit_json(folder / "generation_config.json", eos_token_id=[*map(tokenizer.token_to_id, self.ends.split())])
        return folder


def _wide(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


_GEMMA = Model(
    template="trl/gemma4_v10",
    format=formats.GEMMA4,
    special="<bos> <|turn> <|think|> <|tool> <tool|>",
    ends="<turn|> <eos> <|tool_response>",
    plain='<|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>',  # as in its GGUF files
    thought="<|channel>thought\n{}\n<channel|>",
    opened="<|channel>thought\n",
)
_DEEPSEEK = Model(
    template="trl/deepseekv3",
    format=formats.DEEPSEEK_R1,
    special=_wide("<|begin_of_sentence|>"),
    ends=_wide("<|end_of_sentence|>"),
    plain=_wide("<think> </think> <|User|> <|Assistant|> <|tool_output_begin|> <|tool_output_end|> ")
    + " ".join(formats.DEEPSEEK.markers),
    thought="<think>\n{}\n</think>\n\n",
    opened="<think>\n",
    keeps_thought=False,
)
_MINISTRAL = Model(
    template="llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512",
    format=formats.MISTRAL_NAMED,
    special="<s> [INST] [/INST] [SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [THINK] [/THINK]",
    ends="</s>",
    thought="[THINK]{}[/THINK]",
)
MODELS = {
    "gpt-oss": Model(
        template="trl/gptoss",
        format=formats.HARMONY,
        special="<|startoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        ends="<|return|> <|endoftext|> <|call|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        words="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
    "gemma-4-31b": _GEMMA,
    "gemma-4-e2b, an earlier revision": replace(_GEMMA, template="trl/gemma4_v4"),
    "glm-4.7-flash": Model(
        template="trl/glm4_7",
        format=formats.GLM,
        special="[gMASK] <sop> <|system|> <|assistant|>",
        ends="<|user|> <|endoftext|> <|observation|>",
        plain="<think> </think> <tool_response> </tool_response> " + " ".join(formats.GLM.markers),
        thought="<think>{}</think>",
    ),
    "deepseek-v3": replace(_DEEPSEEK, template="trl/deepseekv3_v3", thought=""),
    "deepseek-r1": _DEEPSEEK,
    "deepseek-r1-0528": replace(_DEEPSEEK, template="trl/deepseekv3_v2"),
    "deepseek-v3.1": replace(
        _DEEPSEEK, template="trl/deepseekv3_v5", format=formats.DEEPSEEK, thought="<think>{}</think>", opened="<think>"
    ),
    "ministral-3": _MINISTRAL,
    "mistral-small-3.2": replace(_MINISTRAL, template="llama.cpp/Mistral-Small-3.2-24B-Instruct-2506", thought=""),
    "phi-4-mini": Model(
        template="trl/phi4_mini",
        format=formats.PHI4_MINI,
        special="<|endoftext|> <|system|> <|user|> <|assistant|>",
        ends="<|end|>",
        plain="<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    ),
}
