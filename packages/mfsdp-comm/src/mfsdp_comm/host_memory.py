"""Memory that the processes of one Linux host share, with no name in any file system."""

import contextlib
import ctypes
import mmap
import os
import secrets
from collections.abc import Iterator

import torch

__all__ = ["accept", "offer"]


@contextlib.contextmanager
def offer(nbytes: int) -> Iterator[str]:
    """Create zeroed memory, and yield the ticket with which others can map it inside the block.

    A memfd vanishes with its last mapping, however processes end, and /dev/shm's cap does not
    apply. It is reached through /proc, which the kernel opens to this user only.
    """
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if nbytes > installed:
        raise MemoryError(
            f"The ranks ask for {nbytes} bytes of shared memory in all, but this host has "
            f"{installed}. Use smaller buffers or more hosts."
        )
    name = f"mfsdp-{secrets.token_hex(16)}"
    descriptor = _memfd_create(name)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, nbytes)
        yield f"{name} /proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def accept(ticket: str) -> torch.Tensor:
    """The offered bytes, mapped for as long as the tensor lives. OSError if out of reach."""
    name, path = ticket.split()
    # On another host or in another container the path is a stranger's file: look before opening.
    if os.readlink(path) != f"/memfd:{name} (deleted)":
        raise FileNotFoundError(f"{path} is not the memory that was offered")
    descriptor = os.open(path, os.O_RDWR)
    try:
        # Unlike Python's mmap, torch's mapping holds no descriptor.
        path, nbytes = f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_size
        return torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise OSError(str(error)) from error
    finally:
        os.close(descriptor)


def _memfd_create(name: str) -> int:
    """Through libc, because conda's Pythons are built without `os.memfd_create`."""
    library, close_on_exec = ctypes.CDLL(None, use_errno=True), 1
    if not hasattr(library, "memfd_create"):
        raise OSError("this system has no memfd_create")
    descriptor: int = library.memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
