"""Does all that a request needs before it is queued, and so all that can refuse it."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from infercore.contract import Capabilities, RequestError, SamplerSettings, SamplingParams, Tokenizer, checks
from infercore.contract.params import amended
from infercore.frontend.chat.conventions import Conventions, find_conventions
from infercore.frontend.chat.schemas import Schema
from infercore.frontend.chat.tool_choice import callable_functions, needs_grammar
from infercore.frontend.constraints.bad_words import BadWords
from infercore.frontend.constraints.grammar import Grammar, coarsened, write_grammar
from infercore.frontend.constraints.lexicon import Lexicon
from infercore.frontend.constraints.thinking_budget import ThinkingBudget
from infercore.frontend.logits_state import LogitsRules, LogitsState, steering_controls
from infercore.frontend.offload import Lane, is_light, paced
from infercore.frontend.prompts import EncodedPrompt, Prompt, PromptEncoder, check_length
from infercore.plugins import Registry
from infercore.runtime.delegation import check_honoured
from infercore.sampling.defaults import resolve

if TYPE_CHECKING:
    from infercore.frontend.constraints.matcher import GrammarCompiler, GrammarMatcher


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt that is ready to queue. `settings` has an item for each of its answers, which copy `logits_state`."""

    prompt: EncodedPrompt
    params: SamplingParams
    max_length: int
    end_ids: frozenset[int]
    settings: list[SamplerSettings]
    logits_state: LogitsState | None

    @cached_property
    def tool_schemas(self) -> dict[str, Schema]:
        """The parameters of each function that may be called. All its answers share them."""
        return {each["name"]: each.get("parameters", {}) for each in callable_functions(self.params)}

    @property
    def searches_beams(self) -> bool:
        return self.params.beam_width > 1 and self.max_length > len(self.prompt.tokens)

    @cached_property
    def has_grammar(self) -> bool:
        return needs_grammar(self.params)


@dataclass(frozen=True)
class _Controls:
    """What all the prompts that have the same controls share."""

    params: SamplingParams
    end_ids: frozenset[int]
    rules: LogitsRules | None


class InputProcessor:
    """What takes long to make, such as the vocabulary as llguidance needs it, is made when a request first needs it."""

    def __init__(self, tokenizer: Tokenizer, defaults: SamplingParams, registry: Registry) -> None:
        self._tokenizer, self._defaults, self._processors = tokenizer, defaults, registry.logit_processors
        self._formats = [*registry.tool_formats.values()]
        self._conventions: Conventions | None = None
        self._lexicon: Lexicon | None = None
        self._compiler: GrammarCompiler | None = None
        self._making, self._lane = asyncio.Lock(), Lane()

    def encoder(self, context_length: int, most_tokens: float) -> PromptEncoder:
        """Return one for a single request."""
        return PromptEncoder(self._tokenizer, self._chat_conventions, self._lane, context_length, most_tokens)

    async def process(
        self, prompts: Iterable[tuple[Prompt, SamplingParams]], able: Capabilities, context_length: int
    ) -> AsyncGenerator[Request, None]:
        """`able` is what the last stage can do, with the cache that all the stages have."""
        encoder = self.encoder(context_length, 2 * context_length)  # up to there, an error gives the exact count
        takes_snapshots = able.fork and able.cache.trimmable_length is not None
        shared: dict[object, _Controls] = {}
        async for prompt, params in paced(prompts):
            encoded = await encoder.encode(prompt, params, breakpoints=takes_snapshots)
            check_length(encoded, params, context_length)
            settings = resolve(params, self._defaults, len(encoded.tokens), self._tokenizer.vocab_size)
            identities = [id(value) for name, value in vars(params).items() if name != "documents"]
            if (key := (*identities, encoded.chat is None, encoded.is_thinking, encoded.end_ids)) not in shared:
                shared[key] = await self._controls(params, encoded, settings[0], able)
            controls, budget = shared[key], context_length if params.max_tokens is None else params.max_tokens
            yield Request(
                prompt=encoded,
                params=controls.params,
                max_length=min(len(encoded.tokens) + budget, context_length),
                end_ids=controls.end_ids,
                settings=settings,
                logits_state=LogitsState(controls.rules, encoded.tokens) if controls.rules else None,
            )

    async def _controls(
        self, params: SamplingParams, prompt: EncodedPrompt, settings: SamplerSettings, able: Capabilities
    ) -> _Controls:
        for name in ("stop_token_ids", "banned_token_ids", "logit_bias"):
            await self._lane.run(checks.in_vocabulary, name, getattr(params, name), self._tokenizer.vocab_size)
        grammar = await self._grammar(params, prompt)
        needs_logits = steering_controls(params) + ([grammar.param] if grammar else [])
        chat, can_steer = prompt.chat, able.logits and able.generates is None
        has_budget = params.thinking_budget is not None and (
            prompt.is_thinking or (chat is not None and chat.may_think(params) and (chat.thinks or can_steer))
        )
        needs_logits += ["thinking_budget"] * has_budget
        if params.beam_width > 1:
            for name in (name for name in needs_logits if name != "min_tokens"):
                raise RequestError(f"Beam search ranks by the model's own probabilities, and takes no {name}.", name)
            needs_logits.append("beam_width")
        if able.generates is not None:
            check_honoured(able.generates, params, settings, needs_logits)
        elif not able.logits:
            needs_logits += ["logprobs"] * ((params.logprobs, params.prompt_logprobs) != (None, None))
            for name in needs_logits:
                raise RequestError(f"This model has no logits or log-probabilities, which {name} needs.", name)
        elif params.repetition_penalty is None and self._defaults.repetition_penalty is not None:
            params = amended(params, repetition_penalty=self._defaults.repetition_penalty)
        self._check_processors(params, able)
        usual_ends = () if params.ignore_eos else self._tokenizer.eos_token_ids | prompt.end_ids
        end_ids = frozenset(usual_ends).difference(chat.inner_ids if chat else ()).union(params.stop_token_ids)
        is_unsampled = params.max_tokens == 0 or params.beam_width > 1
        if is_unsampled or not (grammar or has_budget or steering_controls(params)):
            return _Controls(params, end_ids, None)
        budget = await self._budget(params, chat, prompt.is_thinking) if chat and has_budget else None
        matcher = await self._matcher(grammar, params, prompt) if grammar else None
        return _Controls(params, end_ids, await self._rules(params, matcher, budget, end_ids))

    async def _grammar(self, params: SamplingParams, prompt: EncodedPrompt) -> Grammar | None:
        return await self._lane.run(partial(write_grammar, chat=prompt.chat, is_thinking=prompt.is_thinking), params)

    async def _matcher(self, grammar: Grammar, params: SamplingParams, prompt: EncodedPrompt) -> "GrammarMatcher":
        try:
            return await self._compile(grammar)
        except RequestError:
            coarser = await self._grammar(await self._lane.run(coarsened, params), prompt)
            return await self._compile(coarser or grammar)  # if it is the same, so is the refusal

    async def _budget(self, params: SamplingParams, chat: Conventions, is_open: bool) -> ThinkingBudget:
        # A tag in mid-line derails a model. The end of a channel comes straight after its text.
        closer, gap = chat.reasoning.closer, "" if chat.format.content_opener else "\n"
        encode, to_content = (
            partial(self._tokenizer.encode, add_special_tokens=False),
            closer + chat.format.content_opener,
        )
        return ThinkingBudget(
            left=params.thinking_budget or 0,
            is_open=is_open,
            opener=chat.reasoning.opener.encode(),
            closer=closer.encode(),
            closing=await encode(gap + closer),
            last_resort=None if gap else (to_content.encode(), await encode(to_content)),
            pieces=(await self._whole_vocabulary()).pieces,
            markers={token: marker.encode() for marker, token in chat.special.items()},
        )

    async def _chat_conventions(self) -> Conventions:
        self._conventions = self._conventions or await find_conventions(self._tokenizer, self._formats)
        return self._conventions

    def _check_processors(self, params: SamplingParams, able: Capabilities) -> None:
        there = self._processors if able.logit_processors is None else able.logit_processors
        usable = [name for name in self._processors if name in there]
        for name, options in params.logit_processors.items():
            if name not in usable:
                raise RequestError(
                    f"There is no logit processor {name!r:.80} both here and where the last stage runs. "
                    f"There are: {', '.join(usable) or 'none'}.",
                    "logit_processors",
                )
            try:
                self._processors[name].check(options)
            except Exception as error:  # the options are any JSON, so a plugin's check may trip over them
                raise RequestError(
                    f"The logit processor {name} refused its options: {error}", "logit_processors"
                ) from None

    async def _rules(
        self,
        params: SamplingParams,
        matcher: "GrammarMatcher | None",
        budget: ThinkingBudget | None,
        end_ids: frozenset[int],
    ) -> LogitsRules:
        reads_text = bool(matcher or params.bad_words or params.dry_multiplier)
        lexicon = await self._whole_vocabulary() if reads_text else Lexicon([])

        def make() -> LogitsRules:
            bad_words = BadWords(params.bad_words, lexicon) if params.bad_words else None
            permitted = None
            if bad_words or params.banned_token_ids:
                permitted = np.ones(self._tokenizer.vocab_size, bool)
                permitted[[*params.banned_token_ids, *(bad_words.always if bad_words else ())]] = False
            given = params.dry_sequence_breakers if params.dry_multiplier else ()
            breakers = (lexicon.containing(each.encode()) if isinstance(each, str) else [each] for each in given)
            return LogitsRules(
                params=params,
                vocab_size=self._tokenizer.vocab_size,
                end_ids=end_ids,
                lexicon=lexicon,
                biased=np.fromiter(params.logit_bias, np.uint32),
                biases=np.fromiter(params.logit_bias.values(), np.float32),
                permitted=permitted,
                bad_words=bad_words,
                breakers=lexicon.special.union(*breakers),
                matcher=matcher,
                budget=budget,
                processors=self._processors,
            )

        is_heavy = params.bad_words or params.dry_multiplier or not is_light(params)
        return await self._lane.take(partial(asyncio.to_thread, make)) if is_heavy else make()

    async def _whole_vocabulary(self) -> Lexicon:
        async with self._making:
            self._lexicon = self._lexicon or await Lexicon.of(self._tokenizer)
            return self._lexicon

    async def _compile(self, grammar: Grammar) -> "GrammarMatcher":
        lexicon = await self._whole_vocabulary()

        def make() -> "GrammarCompiler":
            from infercore.frontend.constraints.matcher import GrammarCompiler

            return GrammarCompiler(lexicon)

        async with self._making:
            self._compiler = self._compiler or await asyncio.to_thread(make)
        return await self._compiler.start(grammar)
