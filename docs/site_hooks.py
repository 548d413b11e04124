"""MkDocs hooks: the navigation, the reference that comes from the code, and pages for links that leave docs/.

A page's line `<!-- generated: NAME -->` becomes what the function of that name in `SECTIONS` yields. A link to another
file of the repository, which works as it is on GitHub, leads on the site to a page with that file's docstring or text.
"""

import ast
import contextlib
import inspect
import io
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, InclusionLevel
from pygments.formatters import HtmlFormatter

import kernelgate
from kernelgate import dumps, fabric, references
from kernelgate._catalog import REASONS
from kernelgate._cli import main, ops
from kernelgate._plugin import options
from kernelgate.references._formula.language import Language
from kernelgate.runners import api
from kernelgate.runners._chips.table import built_in

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=[\w`.)])\]\(([./]*\w[\w./-]*)(#[\w-]*)?\)")
# A folder with more files than this is only listed.
MOST_SHOWN = 6


def fenced(text, language="text"):
    return f"````{language}\n{text.rstrip()}\n````"


def prose(docstring):
    """Return a docstring as Markdown. Outside code, its `<`, `*` and `__` are meant literally."""

    def escaped(match):
        return match[1] or {"<": "&lt;", " * ": r" \* ", "__": r"\_\_"}[match[0]]

    return re.sub(r"(`[^`]*`|^    .*)|<| \* |__", escaped, docstring, flags=re.MULTILINE)


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def printed_by(*words):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit), mock.patch.dict(os.environ, COLUMNS="90"):
        main.main(words)
    return output.getvalue()


def described(name, value):
    """Yield the section of one public function or class."""
    yield f"### `{name}`"
    with contextlib.suppress(ValueError, TypeError):
        signature = inspect.signature(value)
        shown = [each for each in signature.parameters.values() if each.name not in ("self", "unknown")]
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in shown])
        yield fenced(f"{name}{bare}", "python")
    yield prose(inspect.cleandoc(value.__doc__ or ""))
    methods = [(key, each) for key, each in vars(value).items() if inspect.isfunction(each) and key[0] != "_"]
    yield "\n".join(f"- `{key}`: {prose(' '.join(each.__doc__.split()))}" for key, each in methods if each.__doc__)


def api_section():
    for module in (kernelgate, references, dumps, fabric, api):
        yield f"## `{module.__name__}`"
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield from described(name, value)


def language_section():
    yield "## The functions of `f`"
    for name, function in vars(Language).items():
        if inspect.isfunction(function) and not name.startswith("_") and function.__doc__:
            yield from described(f"f.{name}", function)


def ops_section():
    for name in ops.FORMULAS:
        title, _, rest = printed_by("ops", "--markdown", name).partition("\n")
        yield f"## `{name}`\n\n{title.removeprefix('## ')}\n{rest}"


def commands_section():
    for name in sorted([*main._COMMANDS, "dumps reference", "dumps repeat", "dumps agree"]):
        yield f"## `kernelgate {name}`\n\n{fenced(printed_by(*name.split(), '--help'))}"


def options_section():
    parser = pytest.Parser(_ispytest=True)
    options.add(parser)
    shown = [each for each in parser.getgroup("kernelgate").options if "SUPPRESS" not in each.attrs()["help"]]
    yield "This is what `pytest --help` says of them:"
    yield table(("Option", "Help"), [(f"`{each.names()[0]}`", each.attrs()["help"]) for each in shown])


def reasons_section():
    yield table(("Reason", "Meaning"), [(f"`{reason}`", meaning) for reason, meaning in REASONS.items()])


def chips_section():
    for backend in dict.fromkeys(chip.backend for chip in built_in().values()):
        chips = [vars(chip) for chip in built_in().values() if chip.backend == backend]
        fields = [field for field in chips[0] if field != "name"]
        yield f"## The limits of `{backend}` chips"
        rows = [(f"`{chip['name']}`", *(chip[field] for field in fields)) for chip in chips]
        yield table(("Chip", *(f"`{field}`" for field in fields)), rows)


SECTIONS = {
    "api": api_section,
    "chips": chips_section,
    "commands": commands_section,
    "language": language_section,
    "ops": ops_section,
    "options": options_section,
    "reasons": reasons_section,
}


def page_of(path):
    """Return where a file or a folder of the repository is on the site."""
    if path.is_relative_to(DOCS):
        return path
    return DOCS / "source" / f"{path.relative_to(ROOT)}.md".replace("/.", "/").lstrip(".")


def relinked(text, path):
    """Return the Markdown of `path` with links that work on the site, and the files that those lead to."""
    targets = []

    def moved(link):
        targets.append((path.parent / link[1]).resolve())
        if not targets[-1].exists():
            raise PluginError(f"{path} links to {link[1]}, which does not exist")
        return f"]({os.path.relpath(page_of(targets[-1]), page_of(path).parent)}{link[2] or ''})"

    return LINK.sub(moved, text), targets


def source_page(path):
    """Yield the page of a file or a folder that is not part of the manual."""
    yield f"# `{path.relative_to(ROOT)}`"
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file() and each.suffix != ".so")
        for file in files:
            yield f"## `{file.name}`\n\n{listing(file)}" if len(files) <= MOST_SHOWN else f"- `{file.name}`"
        return
    docstring = ast.get_docstring(ast.parse(path.read_text())) if path.suffix == ".py" else None
    is_explanation = docstring and "\n\n" in docstring and path.name != "_catalog.py"
    yield prose(docstring) if is_explanation else listing(path)


def listing(path):
    return fenced(path.read_text(), {".py": "python", ".cu": "cuda", ".cl": "c"}.get(path.suffix, path.suffix[1:]))


def on_config(config):
    sections = (DOCS / "index.md").read_text().split("\n## ")[1:]
    config.nav = [
        {text.partition("\n")[0]: [{title: page} for title, page in re.findall(r"^- \[(.*?)]\((.*?)\)", text, re.M)]}
        for text in sections
    ]
    config.nav[0]["Start"].insert(0, {"All pages": "index.md"})


def on_files(files, config):
    waiting, seen = sorted(DOCS.rglob("*.md")), set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        text, targets = relinked(path.read_text(), path) if path.suffix == ".md" else (None, [])
        waiting += targets
        if not path.is_relative_to(DOCS):
            name, content = str(page_of(path).relative_to(DOCS)), text or "\n\n".join(source_page(path))
            files.append(File.generated(config, name, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    styles = {"default": ".codehilite", "github-dark": '[data-bs-theme="dark"] .codehilite'}
    rules = [HtmlFormatter(style=style).get_style_defs(scope) for style, scope in styles.items()]
    files.append(File.generated(config, "code.css", content="\n".join([*rules, (DOCS / "site.css").read_text()])))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.generated_by is None:
        markdown, _ = relinked(markdown, DOCS / page.file.src_uri)
    return re.sub(r"<!-- generated: (\w+) -->", lambda marker: "\n\n".join(SECTIONS[marker[1]]()), markdown)
