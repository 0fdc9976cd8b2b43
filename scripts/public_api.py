"""Lists the public API of the `hetr` crate, from the pages that `cargo doc` wrote.

    public_api.py target/doc/hetr > tests/public-api.txt

The pages are the source because they show what a user sees: the items of the internal crates are
inlined where `hetr` exports them, and no nightly compiler is needed.

It then fails if the examples leave something out. A function, method or associated constant must
be used in an example on its own page. A type or trait that has none of those, such as an error or
a plain struct, must be named in an example on any page. Hidden lines and comments do not count.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
# What follows one of these is derived by the compiler, or stands on another item's page.
END = re.compile(r'<h2 id="(synthetic-implementations|blanket-implementations|deref-methods)')
REEXPORT = re.compile(r'<dt id="reexport\.(\w+)"><code>(.*?)</code>')
# A program may rely on these as on any other part of a signature.
AUTO_TRAIT = re.compile(r'<h3 class="code-header">impl[^!]*? (!?)<a [^>]*>(Send|Sync)</a> for')
# One that is marked `ignore` or `compile_fail` has a further class.
EXAMPLE = re.compile(
    r'<div class="example-wrap"><pre class="rust rust-example-rendered">(.*?)</pre>', re.DOTALL
)
NOT_CODE = re.compile(r'<span class="(comment|doccomment|string)">.*?</span>', re.DOTALL)
TRAIT_END = re.compile(r'<h2 id="(foreign-impls|implementors)')
MEMBER = re.compile(r"(?:pub )?(?:const |async |unsafe )*(?:fn|const) (\w+)")
RECEIVER = re.compile(r"\((&('\w+ )?)?(mut )?self\b")


def text(markup: str) -> str:
    """The code in `markup`, on one line."""
    markup = re.sub(r"<summary.*?</summary>|ⓘ", "", markup, flags=re.DOTALL)
    code = " ".join(html.unescape(re.sub(r"<[^>]*>", "", re.sub("</?div", " <", markup))).split())
    return re.sub(r",? (?=\))|(?<=\() |,$", "", code)


def members(page: str) -> Iterator[str]:
    """The item's own methods, and the traits that it implements."""
    is_own = False
    for level, markup in HEADER.findall(END.split(page)[0]):
        line = text(markup)
        if level == "3":
            is_own = " for " not in line.split(" where ")[0]
        if level == "3" and not is_own and "StructuralPartialEq" not in line:
            yield line
        elif level == "4" and is_own:
            yield line
    for header in re.findall(r'<h3 class="code-header">.*?</h3>', page, re.DOTALL):
        if found := AUTO_TRAIT.match(header):
            yield f"impl {found[1]}{found[2]}"


def pages(folder: Path) -> Iterator[tuple[str, str, str]]:
    """The path, the declaration and the page of each item."""
    for file in sorted(folder.rglob("*.*.html")):
        page = file.read_text(encoding="utf-8")
        # A page without a declaration only redirects.
        if declaration := DECLARATION.search(page):
            modules = file.parent.relative_to(folder.parent).parts
            yield "::".join([*modules, file.name.split(".")[1]]), text(declaration[1]), page


def listing(folder: Path) -> Iterator[str]:
    """Each item by its path, with its declaration and its members in sorted order."""
    items = {path: [head, *sorted(set(members(page)))] for path, head, page in pages(folder)}
    for file in folder.rglob("index.html"):
        modules = file.parent.relative_to(folder.parent).parts
        for name, markup in REEXPORT.findall(file.read_text(encoding="utf-8")):
            items["::".join([*modules, name])] = [text(markup)]
    if not items:
        sys.exit(f"{folder} has no pages of rustdoc's")
    for path, lines in sorted(items.items()):
        yield path
        yield from (f"    {line}" for line in lines)


def examples(page: str) -> str:
    """The code that the page's examples show, without comments and strings."""
    return " ".join(text(NOT_CODE.sub("", code)) for code in EXAMPLE.findall(END.split(page)[0]))


def uses(path: str, declaration: str, page: str) -> Iterator[tuple[str, str]]:
    """Each function and constant on the page, with a pattern for a use of it."""
    owner = path.rpartition("::")[2]
    if MEMBER.match(declaration):
        yield path, rf"(?<![\w.]){owner}(::<|\()"
    is_trait = declaration.startswith("pub trait ")
    own = (text(markup) for _, markup in HEADER.findall(TRAIT_END.split(page)[0]))
    for line in own if is_trait else members(page):
        if member := MEMBER.match(line):
            name, qualifier = member[1], r"\w+" if is_trait else owner
            call = rf"|\.{name}(::<|\()" if RECEIVER.search(line) else ""
            yield f"{path}::{name}", rf"\b{qualifier}::{name}\b{call}"


def without_example(folder: Path) -> Iterator[str]:
    """What the examples leave out. A call is known by its name, and not by its receiver's type."""
    anywhere = " ".join(examples(file.read_text("utf-8")) for file in folder.rglob("*.html"))
    for path, declaration, page in pages(folder):
        code, patterns = examples(page), dict(uses(path, declaration, page))
        yield from (name for name, pattern in patterns.items() if not re.search(pattern, code))
        if not patterns and not re.search(rf"\b{path.rpartition('::')[2]}\b", anywhere):
            yield path


if __name__ == "__main__":
    print(*listing(Path(sys.argv[1])), sep="\n")
    if missing := list(without_example(Path(sys.argv[1]))):
        sys.exit("\n    ".join(["These are in no example on their page:", *missing]))
