"""Virtual environments that hold only what a package declares, made without downloading.

Other projects' distributions are linked in from the running environment: torch is too large to
install once for each package.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def run(*command, cwd=None, succeeds=True):
    """The command's output. Nothing of the checkout is on its path."""
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    variables["PATH"] = os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"]])
    finished = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1500,
    )
    assert (finished.returncode == 0) == succeeds, f"{command} printed:\n{finished.stdout}"
    return finished.stdout


class CleanEnvironment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.bin = folder / "bin"
        self._site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self._linked = set()

    def link(self, *requirements, extras=()):
        """Provide other projects' `requirements`, and theirs in turn."""
        for each in map(Requirement, requirements):
            markers = ({"extra": extra} for extra in ("", *extras))
            wanted = not each.marker or any(map(each.marker.evaluate, markers))
            key = (each.name, frozenset(each.extras))
            if wanted and key not in self._linked and not each.name.startswith("mfsdp"):
                self._linked.add(key)
                distribution = metadata.distribution(each.name)
                self._link_files(distribution)
                self.link(*distribution.requires or (), extras=each.extras)

    def _link_files(self, distribution):
        record = distribution.read_text("RECORD").splitlines()
        for name in {line.split(",")[0].split("/")[0] for line in record} - {"..", "__pycache__"}:
            if not (self._site / name).is_symlink():
                (self._site / name).symlink_to(distribution.locate_file(name))

    def install(self, *arguments, succeeds=True):
        """With no index, so that pip fails if it needs anything that was not declared."""
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", self.bin / "python"]
        options = ["--no-index", "--no-compile", "--disable-pip-version-check"]
        return run(*pip, "install", *options, *arguments, cwd=self.folder, succeeds=succeeds)

    def python(self, *arguments, cwd=None, succeeds=True):
        return run(self.bin / "python", *arguments, cwd=cwd or self.folder, succeeds=succeeds)

    def versions(self):
        found = metadata.distributions(path=[str(self._site)])
        return {each.metadata["Name"]: each.version for each in found}

    def layers(self):
        return {name for name in self.versions() if name.startswith("mfsdp-")}
