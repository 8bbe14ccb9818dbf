"""Ollama's lists of models: `tags`, `ps` and `show`. Its `pull` only confirms a model that is already offered."""

import time
from typing import Any

from infercore.contract.params import CONTROLS
from infercore.frontend.chat.conventions import find_conventions, has_template
from infercore.frontend.infill import find_infill
from infercore.llm.pool import Member
from infercore.models.card import Card
from infercore.plugins import Registry
from infercore.server.bodies import Body
from infercore.server.ollama.wire import ERRORS, timestamp, untagged
from infercore.server.routes import Operation, Service

API_VERSION = "0.12.11"
"""The release of Ollama whose fields these routes have. Clients choose features by it."""

_NEVER_S = 3e9


class NamedRequest(Body):
    lacking = CONTROLS
    without_effect = ("verbose", "insecure", "stream")

    name: str | None = None

    def wanted_model(self) -> None:
        return None

    async def member(self, service: Service) -> Member:
        return await service.member(untagged(service, self.model or self.name))


def _details(card: Card) -> dict[str, Any]:
    count = card.parameters
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}.get(
            card.precision, card.precision
        ),
    }


def _entry(name: str, card: Card) -> dict[str, Any]:
    return {"name": name, "model": name, "size": card.size, "digest": card.digest, "details": _details(card)}


async def _tags(service: Service, _: object) -> dict[str, Any]:
    cards = ((name, member.known_card()) for name, member in await service.offered())
    return {"models": [_entry(name, card) | {"modified_at": timestamp(card.modified)} for name, card in cards]}


async def _running(service: Service, _: object) -> dict[str, Any]:
    def entry(member: Member) -> dict[str, Any]:
        card, stages = member.known_card(), member.llm.status()["stages"]
        size = member.memory or card.size
        return _entry(member.name, card) | {
            "size": size,
            "size_vram": size * any(stage["device"] != "cpu" for stage in stages),
            "expires_at": timestamp(member.expires or time.time() + min(member.keep_alive, _NEVER_S)),
            "context_length": card.context_length,
        }

    return {"models": [entry(member) for member in service.pool.members if member.is_loaded]}


async def _capabilities(member: Member, card: Card) -> list[str]:
    if card.task != "generate":
        return ["embedding" if card.task == "embed" else "rerank"]
    if (tokenizer := await member.tokenizer()) is None:
        return ["completion"]
    chats = has_template(tokenizer)
    formats = (member.options.registry or Registry.installed()).tool_formats.values()
    thinks = chats and (await find_conventions(tokenizer, formats)).thinks
    return ["completion", *["tools"] * chats, *["thinking"] * thinks, *["insert"] * bool(await find_infill(tokenizer))]


async def _show(service: Service, body: NamedRequest) -> dict[str, Any]:
    card = (member := await body.member(service)).known_card()
    shape = {"context_length": card.context_length, "embedding_length": card.hidden_size, "block_count": card.n_layers}
    general = {"general.architecture": card.family, "general.parameter_count": card.parameters}
    return {
        "details": _details(card),
        "model_info": general | {f"{card.family}.{name}": value for name, value in shape.items()},
        "capabilities": await _capabilities(member, card),
        "modified_at": timestamp(card.modified),
    }


async def _pull(service: Service, body: NamedRequest) -> dict[str, Any]:
    (await body.member(service)).known_card()
    return {"status": "success"}


async def _version(*_: object) -> dict[str, Any]:
    return {"version": API_VERSION}


_DETAILS = dict.fromkeys(("format", "family", "parameter_size", "quantization_level"), str)
_ENTRY = {"name": str, "model": str, "size": int, "digest": str, "details": _DETAILS}
_TAGS = {"models": [_ENTRY | {"modified_at": str}]}
_RUNNING = {"models": [_ENTRY | {"size_vram": int, "expires_at": str, "context_length": int}]}
_SHOWN = {"details": _DETAILS, "model_info": dict, "capabilities": [str], "modified_at": str}

OPERATIONS = [
    Operation("GET", "/api/tags", "The models that are offered", _tags, _TAGS, errors=ERRORS),
    Operation("GET", "/api/ps", "The models that are loaded", _running, _RUNNING, errors=ERRORS),
    Operation("POST", "/api/show", "What a model is and can do", _show, _SHOWN, NamedRequest, ERRORS),
    Operation("POST", "/api/pull", "Whether a model is offered", _pull, {"status": "success"}, NamedRequest, ERRORS),
    Operation("GET", "/api/version", "The version of Ollama's API", _version, {"version": str}, errors=ERRORS),
]
