"""Compares each package's public API with that of every release so far. See `./nox -s api`."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).resolve().parent.parent
BASELINE = (ROOT / "release" / "api-baseline.txt").read_text().strip()


def releases():
    """The first release, which has no tag, and then each tag of the form NAME-vVERSION."""
    command = ["git", "tag", "--list", "mfsdp*-v*"]
    return [BASELINE, *subprocess.check_output(command, cwd=ROOT, text=True).split()]


def load(tree):
    """Read, never imported, so the two versions cannot meet."""
    sources = sorted(tree.glob("packages/*/src/*/__init__.py"))
    loader = griffe.GriffeLoader(
        search_paths=[path.parents[1] for path in sources], allow_inspection=False
    )
    packages = {path.parent.name: loader.load(path.parent.name) for path in sources}
    loader.resolve_aliases(external=False)
    return packages


def breaks(old_tree, new_tree):
    old, new = load(old_tree), load(new_tree)
    assert old
    return [f"{name} was removed" for name in old.keys() - new.keys()] + [
        f"{each.obj.path}: {each.kind.value} ({each.old_value} -> {each.new_value})"
        for name in sorted(old.keys() & new.keys())
        for each in griffe.find_breaking_changes(old[name], new[name])
    ]


@pytest.mark.parametrize("release", releases())
def test_nothing_public_has_broken_since(release, tmp_path):
    archive = subprocess.run(["git", "archive", release, "packages"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.fail(f"This clone lacks commit {release}. Run `git fetch --unshallow`.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    assert breaks(tmp_path, ROOT) == []


def test_a_break_behind_a_private_module_is_noticed(tmp_path):
    source = Path("packages", "mfsdp-layout", "src", "mfsdp_layout")
    for tree in ("old", "new"):
        shutil.copytree(ROOT / source, tmp_path / tree / source)
    plan = tmp_path / "new" / source / "_plan.py"
    plan.write_text(plan.read_text().replace("max_lanes", "lanes"))
    found = breaks(tmp_path / "old", tmp_path / "new")
    assert any("plan: Parameter was removed" in each for each in found), found
