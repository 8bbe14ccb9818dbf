"""Request bodies with several fields at the stated limits at once, for each route that takes a body."""

import json
from dataclasses import dataclass
from random import Random

from infercore.contract.structures import MAX_TOOLS
from infercore.server.json_body import MAX_BODY_BYTES, MAX_BRACKETS, MAX_COMMAS
from infercore.server.pooled import MAX_INPUTS
from tests.support.checkpoints import BOS

UNITS = ("the quick brown fox, ", "\U0001f600", " ", "a", "\n", "<|im_end|>", "\x00", "[{", "\u4e16\u754c")
LISTED = 2**18


@dataclass
class Extremes:
    dice: Random
    vocabulary: int
    context: int

    def body(self, path):
        """Return one as bytes. A field is left out if it would overfill the body, so most are within that limit."""
        body = ROUTES[path](self)
        for name in self.dice.sample(sorted(CONTROLS), self.dice.choice([0, 1, 2, 3, 6])):
            more = CONTROLS[name](self)
            if path in LACKING and not more.keys() <= LACKING[path]:
                continue
            more = {key: value for key, value in more.items() if key not in body}
            if len(dumped(body | more)) <= MAX_BODY_BYTES:
                body |= more
        return dumped(body), {name: len(dumped(value)) for name, value in body.items()}

    def pick(self, *values):
        return self.dice.choice(values)

    def text(self, size):
        """About so many bytes of JSON."""
        unit = self.pick(UNITS[0], *UNITS)
        return unit * max(size // (len(dumped(unit)) - 2), 1)

    def ids(self, count):
        return self.dice.choices(range(20, self.pick(30, self.vocabulary)), k=count)

    def words(self, count, length):
        unit = self.pick("a", " ", "\U0001f600", "ab")
        return [f"{index}{unit * length}"[:length] for index in range(count)]

    def size(self):
        """Of all of a request's text: little, about a context, or the whole body."""
        return self.pick(10, 10, 1000, self.context // 2, 3 * self.context, MAX_BODY_BYTES - 2**18)

    def prompts(self, *, only_text=False):
        count = self.pick(1, 8, 128, 128)
        if only_text or self.pick(True, False):
            return [f"{index}{self.text(size)}" for size in [self.size() // count] for index in range(count)]
        return [self.ids(length) for length in [self.pick(1, 370, 2**19 // count // 16)] for _ in range(count)]

    def calls(self):
        arguments = self.pick("{}", json.dumps({"a": [[]] * 50}), json.dumps({"a": self.text(600)}))
        return [(f"call{index}", arguments) for index in range(self.pick(1, 200, 4096, 4097))]

    def turns(self):
        count = self.pick(1, 1, 1, 1000, 4095)
        text = self.text(self.size() // count)
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(count | 1)]

    def messages(self):
        if self.pick(True, True, False):
            return self.turns()
        calls = [{"id": key, "function": {"name": "f0", "arguments": text}} for key, text in self.calls()]
        return [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}, {"role": "tool"}]

    def blocks(self):
        if self.pick(True, True, False):
            return self.turns()
        uses = [{"type": "tool_use", "id": key, "name": "f0", "input": json.loads(text)} for key, text in self.calls()]
        results = [{"type": "tool_result", "tool_use_id": each["id"], "content": "ok"} for each in uses[:4000]]
        return [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]

    def items(self):
        if self.pick(True, True, False):
            return self.turns()
        return [
            {"type": "function_call", "call_id": key, "name": "f0", "arguments": text} for key, text in self.calls()
        ]

    def documents(self):
        count, tokens = self.pick(1, 32, 256), self.pick(300, self.context - 500, LISTED)
        return [self.pick(self.ids, self.text)(tokens // count + 1) for _ in range(count)]

    def schema(self, size):
        names = [f"p{index}" for index in range(size // 26)]
        return {"type": "object", "properties": {name: {"type": "string"} for name in names}}

    def tools(self, key):
        count = self.pick(1, 128, MAX_TOOLS)
        return [
            {"name": f"f{index}", key: self.schema(self.pick(200, 2**21 - 2**17) // count)} for index in range(count)
        ]

    def junk(self):
        """The shapes that cost most to parse, on either side of the limits."""
        return self.pick(
            lambda: [[]] * self.pick(MAX_BRACKETS - 2**14, 1_390_000),
            lambda: [{"a": 0}] * (MAX_BRACKETS - 2**14),
            lambda: [0.5] * (MAX_COMMAS - 2**16),
            lambda: ["a"] * (MAX_COMMAS - 2**16),
            lambda: {f"{index:x}": 0 for index in range(380_000)},
        )()

    def answer(self, length="max_tokens"):
        return {length: self.pick(0, 1, 3, 3), "stream": self.pick(True, False)}

    def completion(self):
        prompts, logprobs = self.prompts(), self.pick(None, None, 0, 20)
        choices = self.pick(1, 128 // len(prompts))
        return {"prompt": prompts, "n": choices, "echo": self.pick(True, False), "logprobs": logprobs, **self.answer()}

    def chat(self):
        scores = self.pick({}, {"logprobs": True, "top_logprobs": 20})
        return {"messages": self.messages(), "n": self.pick(1, 128), **scores, **self.answer(), **self.offer()}

    def offer(self, key="parameters"):
        choice = {"type": "any"} if key == "input_schema" else "required"
        return self.pick(dict, dict, lambda: {"tools": self.tools(key)} | self.pick({}, {"tool_choice": choice}))()

    def megatron(self):
        prompts = self.prompts(only_text=True)
        neighbours = [[self.text(3000)] for _ in prompts] if self.pick(True, False) else None
        scores = self.pick(True, False)
        return {"prompts": prompts, "tokens_to_generate": 2, "logprobs": scores, "neighbours": neighbours}

    def ollama(self):
        shape = self.pick(dict, dict, lambda: {"format": self.schema(self.pick(500, 130_000))})()
        scores = self.pick({}, {"logprobs": True, "top_logprobs": 20})
        return {"options": {"num_predict": 3}, "stream": self.pick(True, False), **shape, **scores}

    def ollama_messages(self):
        if self.pick(True, True, False):
            return self.turns()
        calls = [{"function": {"name": "f0", "arguments": json.loads(text)}} for _, text in self.calls()]
        return [{"role": "assistant", "tool_calls": calls}, *[{"role": "tool", "tool_name": "other"}] * 4000]

    def texts(self):
        count = self.pick(1, 128, MAX_INPUTS, MAX_INPUTS + 1)
        return [f"{index}{text}" for text in [self.text(self.size() // count)] for index in range(count)]

    def embedding(self):
        inputs = self.pick(
            self.texts, self.texts, lambda: [[BOS] * length for length in [self.pick(2, 200)] * MAX_INPUTS]
        )()
        return {"input": inputs, "truncate": self.pick(True, True, False)}

    def reranking(self):
        query = self.text(self.pick(10, 2**17))
        return {
            "query": query,
            "documents": self.texts(),
            "return_documents": True,
            "truncate": self.pick(True, True, False),
        }


def dumped(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


CONTROLS = {
    "stop": lambda x: {"stop": x.words(16, 256)},
    "stop_token_ids": lambda x: {"stop_token_ids": x.ids(LISTED), "min_tokens": x.pick(0, 0, 1)},
    "banned_token_ids": lambda x: {"banned_token_ids": x.ids(LISTED)},
    "logit_bias": lambda x: {"logit_bias": dict.fromkeys(range(x.pick(8192, x.vocabulary, LISTED)), 1)},
    "bad_words": lambda x: {"bad_words": x.words(256, x.pick(4, 256))},
    "dry": lambda x: {"dry_multiplier": 1, "dry_range": 8192, "dry_sequence_breakers": x.words(256, x.pick(2, 64))},
    "penalties": lambda x: {"repetition_penalty": 1.1, "frequency_penalty": 1, "temperature": 1, "top_p": 0.9},
    "documents": lambda x: {"documents": x.documents()},
    "shape": lambda x: x.pick(
        lambda: {"choices": x.words(4096, x.pick(8, 256))},
        lambda: {"regex": "|".join(x.words(x.pick(10, 1800), 8))},
        lambda: {"response_format": {"type": "json_schema", "json_schema": {"schema": x.schema(x.pick(500, 130_000))}}},
    )(),
    "beams": lambda x: {"beam_width": 16},
    "chat_template_kwargs": lambda x: {"chat_template_kwargs": {"a": [0] * 32_000}},
    "junk": lambda x: {x.pick("metadata", "metadata", "stop", "documents"): x.junk()},
}
LACKING = {"/tokenize": {"documents", "chat_template_kwargs"}, "/detokenize": set()}
LACKING |= {
    path: set()
    for path in (
        "/api/embed",
        "/api/embeddings",
        "/api/show",
        "/api/pull",
        "/v1/embeddings",
        "/v1/rerank",
        "/v2/rerank",
    )
}
ROUTES = {
    "/v1/completions": Extremes.completion,
    "/v1/engines/codegen/completions": Extremes.completion,
    "/v1/engines/copilot-codex/completions": lambda x: x.completion() | {"suffix": x.text(1000)},
    "/v1/chat/completions": Extremes.chat,
    "/v1/responses": lambda x: {"input": x.items(), **x.answer("max_output_tokens"), **x.offer()},
    "/v1/messages": lambda x: {"messages": x.blocks(), **x.answer(), **x.offer("input_schema")},
    "/v1/messages/count_tokens": lambda x: {"messages": x.blocks(), **x.offer("input_schema")},
    "/api": Extremes.megatron,
    "/api/chat": lambda x: {"messages": x.ollama_messages(), **x.ollama(), **x.offer()},
    "/api/generate": lambda x: {"prompt": x.text(x.size()), "context": x.ids(x.pick(0, 8000, LISTED)), **x.ollama()},
    "/api/embed": Extremes.embedding,
    "/api/embeddings": lambda x: {"prompt": x.text(x.size())},
    **dict.fromkeys(("/api/show", "/api/pull"), lambda x: x.pick({}, {"metadata": x.junk()})),
    "/v1/embeddings": lambda x: x.embedding() | {"encoding_format": x.pick("float", "base64")},
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), Extremes.reranking),
    "/tokenize": lambda x: x.pick(
        lambda: {"prompt": x.text(x.pick(LISTED, 2**20, x.size()))}, lambda: {"messages": x.messages()}
    )(),
    "/detokenize": lambda x: {"tokens": x.pick(x.ids, lambda count: [2] * count)(LISTED)},
}
