"""The docstrings' examples run, and the reference shows every public name with one."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import shutil

import hetr
import pytest
from common import ROOT

generator = runpy.run_path(str(ROOT / "scripts/python_api.py"))
MODULES = [generator["module"](name) for name in generator["MODULES"]]
SOURCES = [hetr] + [
    importlib.import_module(f"hetr.{own.name}")
    for own in pkgutil.iter_modules(hetr.__path__)
    if not own.name.startswith("_")
]
EXAMPLES = [test for own in SOURCES for test in doctest.DocTestFinder().find(own) if test.examples]


def walk(item):
    yield item
    for member in item.members:
        yield from walk(member)


def used_by(items):
    """The names in their examples, with `__call__` if one calls an object that it has made."""
    examples = [own for item in items for own in doctest.DocTestParser().get_examples(item.doc)]
    nodes = list(ast.walk(ast.parse("".join(own.source for own in examples))))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {re.match(r"[\w.]*?(\w+):", own.exc_msg)[1] for own in examples if own.exc_msg}
    made = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    return names | ({"__call__"} if made & called else set())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_gives_what_it_shows(example, tmp_path, monkeypatch):
    fixtures = ROOT / "tests/it/fixtures"
    shutil.copy(fixtures / "manual/model.onnx", tmp_path)
    shutil.copytree(fixtures / "language/llama", tmp_path / "tiny-llama")
    (tmp_path / "tiny-llama/chat_template.jinja").write_text("{{ messages[0].content }}")
    monkeypatch.chdir(tmp_path)
    # An example imports all that it uses, so that it can be pasted.
    example.globs, report = {}, []
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert not outcome.failed, "".join(report)


def test_the_page_is_current():
    page = "docs/reference/python-api.md"
    is_current = (ROOT / page).read_text(encoding="utf-8") == generator["page"]()
    assert is_current, f"run: python3 scripts/python_api.py > {page}"


def test_the_page_has_every_public_name_and_its_docstring():
    assert {own.name for own in MODULES} == {x.__name__ for x in SOURCES if hasattr(x, "__all__")}
    for module in MODULES:
        real = importlib.import_module(module.name)
        items = [item for item in module.members if item.kind != "alias"]
        public = {name for name in real.__all__ if not inspect.ismodule(getattr(real, name))}
        assert {item.name for item in items} == public
        for item in (item for item in items if item.kind == "class"):
            bases = [x for x in getattr(real, item.name).__mro__ if x.__module__.startswith("hetr")]
            names = {name for x in bases for name in [*vars(x), *inspect.get_annotations(x)]}
            wanted = {name for name in names if not name.startswith("_") or name == "__call__"}
            assert {own.name for own in item.members} - {"__init__"} == wanted
        assert not [own.name for own in walk(module) if not own.doc and own.kind != "alias"]


def test_every_public_name_is_in_an_example():
    """A member counts only in its own class's examples, since classes share names like `close`."""
    # These classes are lists of keyword arguments. `Network` shows both ends of a federation.
    settings, shared = {"Placement", "Network", "Server"}, {"Server": "Network"}
    missing = []
    for module in MODULES:
        in_module = used_by(walk(module))
        for item in (item for item in module.members if item.kind != "alias"):
            related = [own for own in module.members if own.name == shared.get(item.name)]
            in_item = used_by([*walk(item), *related])
            members = [
                own.name
                for own in item.members
                if own.name != "__init__" and (own.kind == "function" or item.name not in settings)
            ]
            missing += [f"{item.name}.{name}" for name in members if name not in in_item]
            # A class that only a function returns is shown through its members.
            if item.name not in in_module and not members:
                missing.append(f"{module.name}.{item.name}")
    assert not missing
