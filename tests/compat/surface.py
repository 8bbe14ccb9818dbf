"""The public surface as a flat table of facts, and the rules for which changes to it are breaks.

A fact's key is a dotted path. Its value is a signature, or words that must all stay true, such as a field's types.
The word `required` is the reverse: it may go, but may not come. `python -m tests.compat.surface` prints today's table.
"""

import re
import sys
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from types import ModuleType

from infercore.plugins import Registry, hooks
from tests.compat.exports import describe_packages, signature_breaks, signature_of
from tests.support.processes import STATEFUL, infercore, serving

_SIGNATURE = re.compile(r"(async )?def\(")


def breaks(old, new):
    """Return a line for each way in which something that was written for `old` would fail on `new`."""
    found = [f"{key}: it is gone" for key in old if key not in new and not key.endswith("(abstract)")]
    for key, now in new.items():
        was = old.get(key, "")
        if _SIGNATURE.match(was):
            found += [f"{key}: {reason}" for reason in signature_breaks(was, now)]
            continue
        found += [f"{key}: it is no longer {word}" for word in was.split() if word not in (*now.split(), "required")]
        if "required" in set(now.split()) - set(was.split()) and key.rpartition(".")[0] in old:
            found.append(f"{key}: it is now required")
    return sorted(found)


def describe_command(words, help_of):
    """Return the facts of a command and its subcommands, from what typer or argparse prints for `--help`."""
    path, text = ".".join(["command", *words]), help_of(*words)
    facts, subcommands = {path: ""}, []
    for title, body in re.findall(r"^(\w[\w ]*):\n((?:  .*\n?)+)", text, re.MULTILINE):
        for index, entry in enumerate(re.split(r"\n(?=  \S)", body)):
            term, _, about = entry.strip().replace("\n", "  ").partition("  ")
            needed = ["required"] * bool(re.search(r"[\[ ]required\]", about))
            if title == "Commands":
                subcommands.append(term)
            elif term.startswith("{"):
                subcommands += term.strip("{}").split(",")
            elif term.startswith("-"):
                flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", term)
                kind = "switch" if term.endswith(flags[-1]) else "valued"
                choices = "".join(re.findall(r"{(.*)}", term)).split(",")
                words_of = " ".join([kind, *re.findall(r"env\s+var:\s+(\w+)", about), *needed, *choices]).strip()
                facts |= {f"{path}.{flag}": words_of for flag in flags}
            else:
                facts[f"{path}.<{index + 1}>"] = " ".join(needed)
    for name in subcommands:
        facts |= describe_command([*words, name], help_of)
    return facts


def describe_routes(document):
    """Return the facts of an OpenAPI document: each route, and each field that it takes or returns."""
    facts = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            facts[route := f"{method.upper()} {path}"] = " ".join(operation["responses"]["200"]["content"])
            parts = {"request": operation.get("requestBody", {})}
            parts |= {f"reply {status}": reply for status, reply in operation["responses"].items()}
            for part, described in parts.items():
                schema = described.get("content", {}).get("application/json", {}).get("schema")
                if schema is not None:
                    facts |= _fields(f"{route} {part}", [schema], document, is_request=part == "request")
    return facts


def _fields(path, schemas, document, is_request, note=(), within=()):
    """A request must still take each of its types, and a reply must still have each field that it always had."""
    options, pending, entered = [], list(schemas), set()
    while pending:
        schema = pending.pop()
        if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in within:
            entered.add(name)
            pending.append(document["components"]["schemas"][name])
        elif inner := schema.get("anyOf", schema.get("oneOf")):
            pending += inner
        else:
            options.append(schema)
    types = sorted({each["type"] for each in options if "type" in each}) if is_request else []
    facts, within = {path: " ".join([*types, *note])}, {*within, *entered}
    if items := [each["items"] for each in options if each.get("items")]:
        facts |= _fields(f"{path}[]", items, document, is_request, within=within)
    objects = [each for each in options if "properties" in each]
    for name in sorted({name for each in objects for name in each["properties"]}):
        inner = [each["properties"][name] for each in objects if name in each["properties"]]
        note = ["required" if is_request else "always"] * all(name in each.get("required", ()) for each in objects)
        facts |= _fields(f"{path}.{name}", inner, document, is_request, note, within)
    return facts


def describe_plugins(registry):
    """Return the hooks, and the names that users and plugins choose among."""
    facts = {f"hook.{name}": signature_of(hook) for name, hook in vars(hooks).items() if name.startswith("infercore_")}
    for name, spec in registry.engines.items():
        facts[f"engine.{name}"] = " ".join([*spec.dtypes, *spec.quantizations, *spec.options, *spec.models])
    facts |= {f"launcher.{name}": " ".join(each.options) for name, each in registry.launchers.items()}
    facts |= {f"family.{each.model_type}": "" for each in registry.families}
    return facts | {f"strategy.{name}": "" for name in registry.strategies}


def describe():
    """Return the facts of the infercore that is installed, with its plugins."""
    sys.modules["triton_python_backend_utils"] = ModuleType("absent")  # only Triton's own Python has it
    registry = Registry.installed()
    facts = describe_packages(["infercore", *sorted(entry.module for entry in entry_points(group="infercore"))])
    facts |= describe_plugins(registry)
    for words in ([], *([name] for name in registry.commands)):
        facts |= describe_command(words, lambda *words: infercore(*words, "--help").stdout)
    with redirect_stdout(sys.stderr), serving(*STATEFUL) as server:
        facts |= describe_routes(server.http.get("/openapi.json").json())
        status = server.cluster()  # it has more fields than the document promises
        facts |= {f"status.{name}": "" for name in [*status, *(f"stages[].{name}" for name in status["stages"][0])]}
        metrics = re.findall(r"^# TYPE (infercore\S+) (\w+)", server.http.get("/metrics").text, re.MULTILINE)
    return facts | {f"metric.{name}": kind for name, kind in metrics}


def dumps(facts):
    return "".join(f"{key} : {value}".rstrip() + "\n" for key, value in sorted(facts.items()))


def loads(text):
    return {key: value.strip() for key, _, value in (line.partition(" :") for line in text.splitlines())}


if __name__ == "__main__":
    print(dumps(describe()), end="")
