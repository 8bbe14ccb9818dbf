"""Ends a template's loops once they can do nothing more.

Plain Jinja has no `break`, so a template finds a message's neighbour with a loop over the whole chat and a flag. Done
for each message, as in Gemma 4's, that takes quadratic time.
"""

from jinja2 import nodes


def add_early_exits(template: nodes.Template) -> None:
    """Where a loop over a `range` is one `if` on a namespace's flag, its empty branch becomes a `break`.

    That branch changes nothing, so every later pass would take it too.
    """
    for loop in list(template.find_all(nodes.For)):
        match loop:
            case nodes.For(
                target=nodes.Name(name=variable),
                iter=nodes.Call(node=nodes.Name(name="range")),
                body=[nodes.If() as choice],
                else_=[],
                test=None,
            ) if _flag_holder(choice.test) not in (None, variable, "loop"):
                if not choice.body:
                    choice.body = [nodes.Break(lineno=choice.lineno)]
                elif not (choice.elif_ or choice.else_):
                    choice.else_ = [nodes.Break(lineno=choice.lineno)]


def _flag_holder(test: nodes.Node) -> str | None:
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name
    return None
