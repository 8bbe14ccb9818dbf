"""The Python surface: what each package's `__all__` names, with the signatures and attributes of its classes.

Objects are found as a user's import finds them, so a lazy export, an alias or a move between modules changes nothing.
"""

import inspect
from importlib import import_module
from pathlib import Path

import griffe

_PROTOCOLS = {"__aenter__", "__aexit__", "__aiter__", "__anext__", "__call__", "__enter__", "__exit__", "__iter__"}
_MADE_BY_THE_CORE = {"Generation"}  # its constructor takes private types, so no user can call it
_LITERALS = (bool, int, float, str, type(None))


def describe_packages(roots):
    """Return the facts of these top-level packages, and of the packages within them."""
    facts, folders = {}, [Path(import_module(root).__file__).parent for root in roots]
    loader = griffe.GriffeLoader(search_paths=[folder.parent for folder in folders], allow_inspection=False)
    for root in roots:
        loader.load(root, try_relative_path=False)
    for folder in folders:
        for path in sorted(folder.rglob("__init__.py")):
            package = ".".join(path.parent.relative_to(folder.parent).parts)
            for name in map(str, loader.modules_collection[package].exports or ()):
                if hasattr(module := import_module(package), name):
                    facts |= _describe(f"{package}.{name}", getattr(module, name), loader.modules_collection)
    return facts


def signature_of(function):
    """As `def(a, b=1)`, without annotations. A default that is no plain literal is `...`."""

    def plain(parameter):
        default = parameter.default
        is_kept = default is parameter.empty or type(default) in _LITERALS
        return parameter.replace(annotation=parameter.empty, default=default if is_kept else ...)

    signature = inspect.Signature(list(map(plain, inspect.signature(function).parameters.values())))
    return f"{'async ' * inspect.iscoroutinefunction(function)}def{signature}".replace("=Ellipsis", "=...")


def signature_breaks(old, new):
    """Return griffe's reasons why a call that fits the signature `old` may not fit `new`."""

    def parsed(signature):
        return griffe.visit("api", Path("api.py"), signature.replace("def(", "def call(", 1) + ": ...")

    if old.partition("(")[0] != new.partition("(")[0]:
        return [f"it was {old}, and is {new}"]
    return [
        f"{each.kind.value.lower()}: {(each.old_value or each.new_value).name}"
        for each in griffe.find_breaking_changes(parsed(old), parsed(new))
    ]


def _describe(path, value, modules):
    if not inspect.isclass(value) or value.__module__.partition(".")[0] not in modules.members:
        return {path: signature_of(value) if inspect.isfunction(value) else ""}
    own = [base for base in value.__mro__ if base.__module__.partition(".")[0] in modules.members]
    # Python cannot list what methods set on `self`, which griffe reads from the source.
    names = {*dir(value), *(name for base in own for name in modules[f"{base.__module__}.{base.__qualname__}"].members)}
    caught_as = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
    facts = {path: " ".join(caught_as)}
    has_constructor = not getattr(value, "_is_protocol", False) and value.__name__ not in _MADE_BY_THE_CORE
    for name in sorted(names):
        member = getattr(value, name, None)
        if name == "__init__" and inspect.isfunction(member) and has_constructor:
            facts[f"{path}.{name}"] = signature_of(member)
        elif name in _PROTOCOLS or not (name.startswith("_") or hasattr(Exception, name)):
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            facts[f"{path}.{name}"] = signature_of(member) if is_method else ""
    return facts | {f"{path}.{name}(abstract)": "required" for name in getattr(value, "__abstractmethods__", ())}
