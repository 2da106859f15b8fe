"""Network namespaces that a test makes for itself, to stand for hosts."""

import contextlib
import shutil
import subprocess

import pytest


@contextlib.contextmanager
def namespaces(script):
    """Yields the id of a process that holds them. `script` makes them, then prints "ready"."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"cannot make network namespaces without {', '.join(missing)}")
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if holder.stdout.readline() != "ready\n":
            pytest.skip(f"cannot make network namespaces: {holder.stderr.read().strip()}")
        yield holder.pid
