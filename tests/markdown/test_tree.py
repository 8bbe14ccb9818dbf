"""What a model writes, and the elements that it becomes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infercore.markdown.parser import Parser
from infercore.markdown.tree import render

PARSER = Parser()
PIECES = [*"ab1 \n\n\n\t\r#>-*_`|$[]()\\=.", "```", "1. ", "- ", "\n\n", "|-|\n", "    "]
PIECES += ["$$", "\\[", "\\]", "\\begin", "\\end"]


def blocks(text):
    return ["", {}, *render(PARSER, text)["blocks"]]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def elements(node):
    return [] if isinstance(node, str) else [node, *(each for child in node[2:] for each in elements(child))]


def found(text, tag):
    return [text_of(each) for each in elements(blocks(text)) if each[0] == tag]


@pytest.mark.parametrize(
    "text",
    [
        r"C:\Users\me\.ssh",
        r"C:\$Recycle.Bin and D:\_build\*.txt or D:\a\*.md",
        r"\\server\share\#1",
        "Go to C:\\temp\\\nand look",
        r"\d+\.\d+\*, \[0-9\] and s/\(a\)/b/",
        "2**3 + 4**2",
        "a*b*c, (a+b)*(c+d)*e, x**(1/2) + y**(1/3) and 2 * 3 * 4",
        "f(*args, **kwargs) and *ptr = a*b",
        "/* a comment */ and .* or .*",
        'COUNT(*), MAX(*), "*" or "*", src/*.c and lib/*.h',
        "__init__.py, __name__ and snake_case_name",
        "$5 and $10, $5-$10, $HOME/$USER and ${a}${b}",
        "&lt; &amp; &#65; <b>x</b> <!-- a -->",
        "[1]: https://example.com/a%20b",
        "a[i](x), b[0](), [a](javascript:alert(1)) and setup.py",
        "def f():\n    return  1",
        r"$x^$ and \(\def\a{\a\a}\a\)",
        "$$\nx = 1",
        "between $$ signs",
        "Paul ($$) and Noma ($$), or $$ - $$$",
        "$ ls\n$ a=1\n$ b",
        r"$\ce{H2O}$",
    ],
)
def test_what_is_not_markup_is_as_it_was_typed(text):
    assert found(text, "p") == [text]


@pytest.mark.parametrize(
    ("text", "tag", "expected"),
    [
        ("**a *b* c**, (**d**) and **L**arge **Note:** x", "strong", ["a b c", "d", "L", "Note:"]),
        ("*a*, _b_ and ***c***", "em", ["a", "b", "c"]),
        ("**a**/**b**, src/**/*.c", "strong", ["a", "b"]),
        ("It costs $5. Check `$?` and `exit`.", "code", ["$?", "exit"]),
        ('Your $PATH is **long**. Run `echo "$HOME"`', "strong", ["long"]),
        ("$$\nx\n$$ where **x** is\n```\na\n\nb\n```", "code", ["a\n\nb"]),
        ("$$\na $$\n\n$$b^2\n$$\n\n\\[\nc\n\\].", "math", ["a", "b2", "c"]),
        ("$$\\begin{aligned} a \\\\[6pt]\n\n- c\n\\end{aligned}$$", "mtr", ["a", "\u2212c"]),
        (r"$$\begin{matrix}1\\2\end{matrix} = a \\ b$$", "mtr", ["12=a", "1", "2", "b"]),
        (r"\[a \leq 5\] \[E[X] = 3\] $ x = 5 $", "math", ["a≤5", "E[X]=3", "x=5"]),
        (r"H$_2$O, 5 $\pi$m, CO\(_3\) and \(a\)/\(b\)", "math", ["2", "π", "3", "a", "b"]),
        ("**Step 1**(optional) __a b__", "strong", ["Step 1", "a b"]),
        ("用Python**非常**好。**注意\uff1a**这是", "strong", ["非常", "注意\uff1a"]),
        ("| a | b |\n|-|-|\n| $|x|$ | 1 |\n| `c || d` | 2 | 3 |", "td", ["|x|", "1", "c || d", "2 | 3"]),
        ("这是**重点**内容", "strong", ["重点"]),
        ("**C:\\temp\\**", "strong", ["C:\\temp\\"]),
        (r"\*a\* costs \$5, a\_b", "p", ["*a* costs $5, a_b"]),
        ("- a\n\t- b\n\t\t- c", "ul", ["abc", "bc", "c"]),
        ("Code:\n\n    if a:\n        b", "code", ["if a:\n    b"]),
        ("[a [b] c](https://example.com/a_(b))", "a", ["a [b] c"]),
        ("See https://example.com/?a[0]=1.", "a", ["https://example.com/?a[0]=1"]),
        ("[](https://example.com) ![a](https://example.com/a.png)", "a", ["https://example.com", "a"]),
        ("| a | b |\n|-|-|\n| 1 | `x | y` |", "td", ["1", "x | y"]),
        (r"$\hat{y}_{i}$, \( E = mc^2 \) and the $n$th", "math", ["y^i", "E=mc2", "n"]),
        (r"So \[x^2\] and $$y$$ and $50% + 1$", "math", ["x2", "y", "50%+1"]),
        ("So:\n\\[\na\n+ b\n=\nc\n\\]\nand\n$$\nd\n$$", "math", ["a+b=c", "d"]),
        (r"$$\begin{aligned} a &= b \\ c &= d \end{aligned}$$ $$e \\ f$$", "mtr", ["a=b", "c=d", "e", "f"]),
        ("```python\n\ndef f():\n\treturn 'a'\n\n```", "code", ["\ndef f():\n\treturn 'a'\n"]),
        ("```python\ndef f(): pass\n```", "span", ["python", "def", "f", "pass"]),
        ("```no-such-language\n$a$ **b**", "code", ["$a$ **b**"]),
    ],
)
def test_markup_becomes_elements(text, tag, expected):
    assert found(text, tag) == expected


def test_a_list_keeps_its_numbers():
    items = [each[1] for each in elements(blocks("3. a\n7. b\n7. c")) if each[0] == "li"]
    assert items == [{"value": "3"}, {"value": "7"}, {}]


@pytest.mark.parametrize("marker", ["> ", "- ", "*a ", "[", "$a{"])
def test_the_deepest_text_is_kept(marker):
    assert "end" in text_of(blocks(f"{marker * 500}end{marker[::-1] * 500}"))


def test_maths_brings_no_link_style_or_class():
    drawn = elements(blocks(r"$\href{javascript:a}{b} \style{position:fixed}{c} \class{primary}{d}$"))
    formula = next(each for each in drawn if each[0] == "math")
    assert {name for each in elements(formula) for name in each[1]} == {"display"}


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40), st.lists(st.sampled_from(PIECES), max_size=10))
def test_settled_blocks_and_a_parse_of_the_rest_make_the_whole(start, more):
    start, whole = "".join(start), "".join(start + more)
    first = render(PARSER, start)
    rest = "".join(whole.splitlines(keepends=True)[first["settled_lines"] :])
    assert first["blocks"][: first["settled_blocks"]] + render(PARSER, rest)["blocks"] == blocks(whole)[2:]
