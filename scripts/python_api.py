"""Writes the Python reference from the package's signatures and docstrings.

    python3 scripts/python_api.py > docs/reference/python-api.md

It parses the source instead of importing it. So it needs neither the native module nor PyTorch, and
it sees the docstrings of attributes, which Python does not keep.
"""

import ast
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "python/hetr"
MODULES = ["hetr", "pytorch", "onnx", "language", "collective", "kvstore", "federated"]
HEAD = """\
# Python API

Every public name of the `hetr` package. `scripts/python_api.py` generates this page from the
docstrings, which `help()` shows too. The examples run as tests, in a folder with `model.onnx` (an
MLP with 4 inputs and 3 outputs) and `tiny-llama` (a language model with random weights).

In signatures, a `Path` is a string or an `os.PathLike`, and an `Array` is a NumPy array or a
PyTorch tensor.
"""


@dataclass
class Item:
    """A module, class, function, attribute or type alias."""

    kind: str
    name: str
    signature: str
    doc: str
    members: list["Item"] = field(default_factory=list)


def parse(module: str) -> ast.Module:
    file = "__init__" if module == "hetr" else module
    return ast.parse((PACKAGE / f"{file}.py").read_text(encoding="utf-8"))


def function(node: ast.FunctionDef, name: str) -> Item:
    arguments = re.sub(r"^self(, /)?(, )?", "", ast.unparse(node.args))
    # `unparse` leaves out the spaces around a default, which are usual after a type.
    arguments = arguments.replace("=", " = ")
    result = f" -> {ast.unparse(node.returns)}" if node.returns and name == node.name else ""
    signature = f"{name}({arguments}){result}".replace("'", '"')
    return Item("function", node.name, signature, ast.get_docstring(node) or "")


def class_(node: ast.ClassDef, module: ast.Module) -> Item:
    """The members of a private base class are shown as its own."""
    bases = [ast.unparse(base) for base in node.bases]
    private = [
        own
        for own in module.body
        if isinstance(own, ast.ClassDef) and own.name in bases and own.name.startswith("_")
    ]
    members = [
        item
        for own in [node, *private]
        for item in definitions(own.body, module, node.name)
        # A constructor without a docstring is not for users: a function returns the object.
        if not item.name.startswith("_") or (item.name in ("__init__", "__call__") and item.doc)
    ]
    members.sort(key=lambda item: item.kind == "function")
    shown = ", ".join(base for base in bases if not base.startswith("_"))
    decorated = "@dataclass " * any("dataclass" in ast.unparse(x) for x in node.decorator_list)
    signature = f"{decorated}class {node.name}" + (f"({shown})" if shown else "")
    return Item("class", node.name, signature, ast.get_docstring(node) or "", members)


def definitions(body: list[ast.stmt], module: ast.Module, owner: str = "") -> Iterator[Item]:
    for node, after in itertools.zip_longest(body, body[1:]):
        match after:
            case ast.Expr(ast.Constant(str(text))):
                doc = inspect.cleandoc(text)
            case _:
                doc = ""
        match node:
            case ast.FunctionDef() if "overload" not in map(ast.unparse, node.decorator_list):
                yield function(node, owner if node.name == "__init__" else node.name)
            case ast.ClassDef():
                yield class_(node, module)
            case ast.AnnAssign(ast.Name(name)):
                yield Item("attribute", name, ast.unparse(node).replace("'", '"'), doc)
            case ast.Assign([ast.Name(name)], ast.Subscript() | ast.BinOp()):
                yield Item("alias", name, ast.unparse(node), doc)


def signatures(items: list[Item]) -> str:
    return " ".join(f"{item.signature} {signatures(item.members)}" for item in items)


def module(name: str) -> Item:
    """What its `__all__` names, and the type aliases that their signatures use."""
    tree = parse(name)
    found = list(definitions(tree.body, tree))
    for node in tree.body:
        match node:
            case ast.ImportFrom(str(source), names, 1) if not source.startswith("_"):
                other, imported = parse(source), [own.name for own in names]
                classes = (own for own in definitions(other.body, other) if own.kind == "class")
                found += [own for own in classes if own.name in imported]
            case ast.Assign([ast.Name("__all__")], value):
                public = ast.literal_eval(value)
    items = [item for item in found if item.name in public]
    for alias in reversed([item for item in found if item.kind == "alias"]):
        if re.search(rf"(?<![.\w]){alias.name}\b", signatures(items)):
            items.insert(0, alias)
    items.sort(key=lambda item: ["function", "alias", "class"].index(item.kind))
    title = name if name == "hetr" else f"hetr.{name}"
    return Item("module", title, title, ast.get_docstring(tree) or "", items)


def markdown(doc: str) -> str:
    """Fences the examples, and makes a list of `Args:`."""
    blocks = []
    for block in doc.split("\n\n"):
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif block.startswith("Args:\n"):
            arguments = textwrap.dedent(block.removeprefix("Args:\n")).replace("\n    ", " ")
            block = re.sub(r"^(\w+):", r"- `\1`:", arguments, flags=re.MULTILINE)
        else:
            block = block.replace("\n", " ")
        blocks.append(block)
    return "\n\n".join(blocks)


def entry(item: Item) -> str:
    """A list item, with blank lines only around one of several paragraphs."""
    doc = textwrap.indent(markdown(item.doc), "  ").lstrip()
    gap = "<br>\n  " if item.kind == "function" else " – "
    text = f"- `{item.signature}`" + (gap + doc if doc else "")
    return f"{text}\n" if "\n\n" in doc else text


def section(item: Item) -> Iterator[str]:
    if item.kind == "module":
        yield f"## {item.name}"
    else:
        yield f"### {item.name}"
        if item.signature != f"class {item.name}":
            yield f"`{item.signature}`"
    yield markdown(item.doc)
    if entries := [entry(own) for own in item.members if own.kind != "class"]:
        yield "\n".join(entries).rstrip()
    for own in item.members:
        if own.kind == "class":
            yield from section(own)


def page() -> str:
    modules = [module(name) for name in MODULES]
    links = " | ".join(f"[`{own.name}`](#{own.name.replace('.', '')})" for own in modules)
    return "\n\n".join([f"{HEAD}\n{links}", *itertools.chain(*map(section, modules))]) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
