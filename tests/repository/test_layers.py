"""Imports run one way, and no folder is a heap."""

import ast
from collections import Counter
from typing import NamedTuple

import pytest

from support.paths import ROOT

# Each package's folders and files, from the bottom up. One may import only from the lines above its own.
LAYERS = {
    "references": [
        "_errors",
        "_arrays",
        "_formats",
        "_formula",
        "_blocks",
        "_evaluate",
        "_intervals",
        "_protocol",
        "_formula_op",
        "_define",
        "_collectives",
        "_ops",
        "_torch",
        "_from_torch",
        "__init__",
    ],
    "runners": [
        "_errors _platform",
        "_extras _sources _ptx",
        "_api",
        "_registry",
        "_images",
        "_chips",
        "_libraries",
        "_compilers",
        "_host_code _oclgrind",
        "_memory",
        "_drivers",
        "api __init__",
    ],
    "receipts": ["_text", "_format", "_compare", "_render", "_progress", "__init__"],
    "conformance": [
        "_catalog _collector",
        "_project",
        "_declare",
        "_inputs",
        "_launch",
        "_judge",
        "_failures",
        "_gates",
        "_provenance",
        "_collectives",
        "_run",
        "_check",
        "_verify _identity _ranks _problems _init",
        "_mutation",
        "_plugin",
        "_cli",
        "dumps fabric __init__ __main__",
    ],
    "controls": ["_shared", "_gates _chips _ranks _library", "_torch", "_self_test", "__init__"],
}
PACKAGES = (*LAYERS, "fixtures")

# What each package may import from the others.
IMPORTABLE = {
    "references": (),
    "runners": ("references/_formats",),
    "receipts": (),
    "conformance": ("references", "runners", "receipts"),
    "controls": ("references", "runners", "receipts", "conformance"),
    "fixtures": ("references/__init__", "conformance/__init__"),
}

# Shared code gets a driver from the registry. Only code that is written for one driver may name it.
DRIVER_USERS = {
    "offline": {
        "_launch/chip_harness.py",
        "_launch/host_code_chip_harness.py",
        "_gates/limits/chips.py",
        "_gates/limits/compiling.py",
        "_identity/build/describing.py",
    },
    "opencl": {"_gates/limits/intel.py"},
    "torch": {
        "_declare/consistency.py",
        "_declare/tensor.py",
        "_launch/host_code_harness.py",
        "_launch/native_watch.py",
        "_launch/torch_harness.py",
        "_run/checker.py",
        "_check/control_worker.py",
        "_problems/worker.py",
        "_plugin/children/worker.py",
        "_collectives/job.py",
        "_collectives/rank.py",
        "_collectives/starting.py",
        "_plugin/children/ranks.py",
    },
}
MOST_MODULES = 20


class Import(NamedTuple):
    """A file, by its path in the repository, and a dotted name that it imports."""

    file: str
    name: str

    def __str__(self):
        return f"{self.file} imports {self.name}"


def files_of(package):
    return sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / package).rglob("*.py"))


def imports_of(package):
    """Yield every import of a package, those inside functions and for type checking included."""
    for file in files_of(package):
        for node in ast.walk(ast.parse((ROOT / file).read_text())):
            if isinstance(node, ast.Import):
                yield from (Import(file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from (Import(file, f"{node.module}.{alias.name}") for alias in node.names)


def our_imports_of(package):
    # A bare `import kernelgate` gives its version and path, and loads nothing else.
    return [each for each in imports_of(package) if each.name.startswith("kernelgate.")]


def place_of_file(file):
    """Return a file's package, and the folder or file directly below it."""
    package, part, *_ = file.removesuffix(".py").split("/")
    return package, part


def place_of_name(name):
    """Return the same for a dotted name."""
    words = name.split(".")[1:]
    package, *rest = words if words[0] in PACKAGES else ("conformance", *words)
    is_module = rest and ((ROOT / package / rest[0]).is_dir() or (ROOT / package / f"{rest[0]}.py").is_file())
    return package, rest[0] if is_module else "__init__"


@pytest.mark.parametrize("package", LAYERS)
def test_a_folder_imports_only_from_the_layers_below_it(package):
    height = {part: index for index, layer in enumerate(LAYERS[package]) for part in layer.split()}
    assert {place_of_file(file)[1] for file in files_of(package)} - set(height) == set(), "give it a place in LAYERS"
    wrong = []
    for each in our_imports_of(package):
        _, importer = place_of_file(each.file)
        imported_package, imported = place_of_name(each.name)
        if imported_package == package and imported != importer and height[imported] >= height[importer]:
            wrong.append(str(each))
    assert wrong == []


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_from_the_packages_below_it(package):
    allowed = {package, *IMPORTABLE[package]}
    imports = our_imports_of(package)
    assert imports
    wrong = []
    for each in imports:
        imported_package, imported = place_of_name(each.name)
        if imported_package not in allowed and f"{imported_package}/{imported}" not in allowed:
            wrong.append(str(each))
    assert wrong == []


def test_only_the_plugin_imports_pytest():
    imports = [each for package in PACKAGES for each in imports_of(package)]
    importers = {each.file for each in imports if each.name.split(".")[0] in ("pytest", "_pytest", "xdist")}
    assert {place_of_file(file) for file in importers} == {("conformance", "_plugin")}


def test_only_code_written_for_one_driver_imports_it():
    users = {}
    for each in our_imports_of("conformance"):
        if place_of_name(each.name) == ("runners", "_drivers"):
            driver = each.name.removeprefix("kernelgate.runners._drivers.").split(".")[0]
            users.setdefault(driver, set()).add(each.file.removeprefix("conformance/"))
    assert users == DRIVER_USERS


def test_no_folder_has_more_than_20_modules():
    modules = [file for folder in (*PACKAGES, "tests") for file in files_of(folder) if not file.endswith("__init__.py")]
    counts = Counter(file.rpartition("/")[0] for file in modules)
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}
