"""Rules for the source that import-linter cannot express."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
PRIVATE = re.compile(r"_(?!_|mfsdp)\w+")
# Private to Python, MORI, transformers and TorchTitan.
NOT_TORCHS = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_handle", "_make"}
NOT_TORCHS |= {"_replace", "_complete", "_no_split_modules", "_owner"}
NOT_TORCHS |= {"_get_output_dir", "_push_from_checkpoint"}


@functools.cache
def parse(*patterns):
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    assert paths
    return {path: ast.parse(path.read_text()) for path in paths}


def nodes(tree, *kinds):
    return (node for node in ast.walk(tree) if isinstance(node, kinds))


def where(path, node):
    return f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}"


def is_own(attribute):
    return re.fullmatch(r"self|cls|super\(.*\)", ast.unparse(attribute.value))


def members(cls):
    """What a class defines in its body, or assigns on `self`."""
    names = {each.attr for each in assigned(cls) if is_own(each)}
    for statement in cls.body:
        if isinstance(statement, ast.FunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names |= {n.id for n in nodes(statement, ast.Name) if isinstance(n.ctx, ast.Store)}
    return names


def all_members(trees):
    return {name for tree in trees for cls in nodes(tree, ast.ClassDef) for name in members(cls)}


def assigned(tree):
    """The attributes in `a.b = c`, `a.b += c` and `del a.b`."""
    return (each for each in nodes(tree, ast.Attribute) if not isinstance(each.ctx, ast.Load))


def imported(tree):
    """Each import statement with the dotted names in it. Relative ones start with their dots."""
    for node in nodes(tree, ast.Import, ast.ImportFrom):
        start = "" if isinstance(node, ast.Import) else "." * node.level
        start += f"{node.module}." if getattr(node, "module", None) else ""
        yield from ((node, start + alias.name) for alias in node.names)


def test_private_torch_names_are_used_only_in_compat():
    sources = parse("packages/*/src/**/*.py")
    outside = {p: tree for p, tree in sources.items() if "_compat" not in (p.stem, p.parent.name)}
    ours = all_members(outside.values()) | NOT_TORCHS
    # Some of torch's, such as `_parameters`, are also names of our own fields.
    compat = "".join(path.read_text() for path in sources.keys() - outside.keys())
    torchs = set(re.findall(r"^ +torch\.\S*\.(_\w+)$", compat, re.M))
    assert "_local_tensor" in torchs
    torchs |= {*dir(torch.nn.Module()), *dir(torch.Tensor)}

    found = []
    for path, tree in outside.items():
        uses = [(node, node.attr, is_own(node)) for node in nodes(tree, ast.Attribute)]
        uses += [
            (call, str(getattr(call.args[1], "value", "")), False)
            for call in nodes(tree, ast.Call)
            if ast.unparse(call.func) in ("getattr", "hasattr", "setattr")
        ]
        found += [
            where(path, node)
            for node, name, on_self in uses
            if PRIVATE.fullmatch(name) and (name not in ours or (name in torchs and not on_self))
        ]
        paths = [*imported(tree), *((node, str(node.value)) for node in nodes(tree, ast.Constant))]
        found += [where(path, node) for node, name in paths if re.match(r"torch(\.\w+)*\._", name)]
    assert not found, "Reach these through the package's _compat:\n" + "\n".join(found)


def test_only_a_class_assigns_its_fields():
    sources = parse("packages/mfsdp-fsdp2/src/**/*.py")
    # These are torch's fields, which our tensor subclasses only override.
    fields = all_members(sources.values()) - {"__init__", "data", "grad", "numpy", "_local_tensor"}

    found = [
        where(path, target)
        for path, tree in sources.items()
        for target in assigned(tree)
        if target.attr in fields and not is_own(target) and ast.unparse(target.value) != "ctx"
    ]
    assert not found, "Give the class a method that does this:\n" + "\n".join(found)


def test_no_modules_import_each_other():
    """import-linter compares siblings, so it misses a module that imports its own package."""
    sources = parse("packages/**/*.py", "tests/**/*.py", "examples/**/*.py", "release/*.py")
    names = {}
    for path in sources:
        top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        names[path] = ".".join(path.relative_to(top).with_suffix("").parts)
    graph = {name.removesuffix(".__init__"): set() for name in names.values()}

    for path, tree in sources.items():
        for node, name in imported(tree):
            if level := getattr(node, "level", 0):
                name = f"{names[path].rsplit('.', level)[0]}.{name[level:]}"
            module = name if name in graph else name.rpartition(".")[0]
            graph[names[path].removesuffix(".__init__")].add(module)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
