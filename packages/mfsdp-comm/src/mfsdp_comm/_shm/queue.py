"""Operations in flight. Issuing posts a note; the data moves inside waits, in issue order."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident

from mfsdp_comm._backend import Backend, Handle
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._patience import Patience
from mfsdp_comm._shm.control import DONE, ISSUED, RING_SLOTS, Control
from mfsdp_comm._shm.faults import Faults
from mfsdp_comm._shm.transfers import Steps

_SPIN_SECONDS = 0.001

# Moves the data, given the operation's position and whether all ranks posted identical notes.
# Returns the remaining steps, or None if it could finish without waiting.
Transfer = Callable[[int, bool], Steps | None]


class Task(Handle):
    __slots__ = ("header", "index", "lent", "queue")

    def __init__(self, queue: "Queue", index: int, header: bytes) -> None:
        self.queue = queue
        self.index = index
        self.header = header
        self.lent = False  # Whether peers read our buffer itself, and may still be doing so.

    def wait_readable(self) -> None:
        if self.queue.done <= self.index:
            self.queue.run_until(self, returned=False)

    def wait(self) -> None:
        if self.lent or self.queue.done <= self.index:
            self.queue.run_until(self, returned=True)


_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()


class Queue:
    def __init__(self, backend: Backend, control: Control, faults: Faults) -> None:
        self.done = 0
        self._backend = backend
        self._control = control
        self._faults = faults
        self._issued = 0
        self._posted = 0
        self._unposted: deque[bytes] = deque()  # Notes for which the ring has no room yet.
        self._pending: deque[Steps] = deque()
        self._oldest_header = b""
        _queues.add(self)

    def submit(
        self, header: bytes, note: bytes, transfer: Transfer, shared: bool, buffers: object
    ) -> Task:
        """Queue `transfer`. `shared` says that peers can read the buffer which `note` locates."""
        task = Task(self, self._issued, header)
        self._issued += 1
        self._faults.thread = get_ident()
        self._pending.append(self._steps(task, note, transfer, shared, buffers))
        self._unposted.append(note)
        self._post()
        return task

    def run_until(self, task: Task, *, returned: bool) -> None:
        """Work until `task` is done here and, if `returned`, peers have let go of its buffer."""
        self._backend._check_usable()
        patience = last = None
        try:
            while True:
                if self.done <= task.index:
                    index = self.done
                    condition = self._advance()
                elif returned and task.lent:
                    index, condition = task.index, (DONE, task.index + 1)
                    task.lent = not self._control.reached(*condition)
                    if not task.lent:
                        return
                else:
                    return
                if condition is None or (
                    condition != last and self._control.reached_soon(*condition)
                ):
                    continue
                if self._do_other_work():
                    continue
                if patience is None or condition != last:
                    patience, last = Patience(self._backend.group, _SPIN_SECONDS), condition
                self._backend._check_usable()  # Another thread may have aborted it.
                header = task.header if index == task.index else self._oldest_header
                self._faults.check_blocked(index, header, condition, patience)
        except BaseException as error:
            self._break(error)
            raise

    def drop_pending(self) -> None:
        self._pending.clear()

    def _break(self, error: BaseException) -> None:
        self._backend._fail(error)
        self.drop_pending()

    def _post(self) -> None:
        while self._unposted and self._control.reached(DONE, self._posted - RING_SLOTS + 1):
            self._control.post(self._posted, self._unposted.popleft())
            self._posted += 1

    def _advance(self) -> tuple[int, int] | None:
        """Take the oldest operation as far as it goes. Returns what it waits for, if anything."""
        if self._unposted:
            self._post()
        condition = next(self._pending[0], None)
        if condition is None:
            self._pending.popleft()
            self.done += 1
            self._control.own_words[DONE] = self.done
        return condition

    def _do_other_work(self) -> bool:
        """Advance all of this thread's backends: a peer may wait for them in another order."""
        thread = get_ident()
        finished_any = False
        for queue in list(_queues):
            if queue._pending and queue._faults.thread == thread and queue._backend.usable:
                before = queue.done
                if queue is self:
                    self._advance()
                else:
                    queue._advance_for_another()
                finished_any |= queue.done > before
        return finished_any

    def _advance_for_another(self) -> None:
        # A fault breaks this backend, and its own next wait reports it.
        with contextlib.suppress(CommunicationError):
            try:
                self._advance()
            except BaseException as error:
                self._break(error)
                raise

    def _steps(
        self, task: Task, note: bytes, transfer: Transfer, shared: bool, buffers: object
    ) -> Steps:
        """One operation's life. This frame holds `buffers` until the data has moved."""
        control, index = self._control, task.index
        self._oldest_header = task.header
        while self._posted <= index:
            yield DONE, index - RING_SLOTS + 1
        while not control.reached(ISSUED, index + 1):
            yield ISSUED, index + 1
        identical = control.all_posted_exactly(index, note)
        if not identical:
            self._faults.check_headers(index, task.header)
        task.lent = identical and shared
        steps = transfer(index, identical)
        if steps is not None:
            yield from steps
        if task.lent:
            self._faults.check_no_abort(task.header)
