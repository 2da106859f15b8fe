"""Operations in flight. Issuing posts a note; the data moves inside waits, in issue order."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import NamedTuple

from mfsdp_comm._backend import Backend, Handle
from mfsdp_comm._backoff import Backoff
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._shm.control_block import ALARM, DONE, ISSUED, RING_SLOTS, ControlBlock
from mfsdp_comm._shm.faults import Faults
from mfsdp_comm._shm.transfers import Steps

_SPIN_SECONDS = 0.0008

# Moves the data, given the operation's position and whether all ranks posted identical notes.
# Returns the remaining steps, or None if it could finish without waiting.
Transfer = Callable[[int, bool], Steps | None]
Condition = tuple[int, int]  # A word of the control block, and the value that peers must reach.


class Plan(NamedTuple):
    """All that is the same each time an operation is repeated on the same buffers."""

    header: bytes
    note: bytes
    common: bytes  # The start of the note, which says where the whole buffer is.
    transfer: Transfer
    shared: bool  # Whether peers can read that buffer.
    segments: tuple[Callable[[], object], ...] = ()  # Weak references to those that it reads.


class Task(Handle):
    __slots__ = ("header", "index", "lent", "queue")

    def __init__(self, queue: "Queue", index: int, header: bytes) -> None:
        self.queue = queue
        self.index = index
        self.header = header
        self.lent = False  # Whether peers read our buffer itself, and may still be doing so.

    def wait_readable(self) -> None:
        if self.queue.done <= self.index:
            self.queue.run_until(self, False)

    def wait(self) -> None:
        if self.lent or self.queue.done <= self.index:
            self.queue.run_until(self, True)


# Not a WeakSet, which cannot be listed while another thread adds to it.
_queues: "weakref.WeakValueDictionary[int, Queue]" = weakref.WeakValueDictionary()


class Queue:
    def __init__(self, backend: Backend, control: ControlBlock, faults: Faults) -> None:
        self.done = 0
        self._backend = backend
        self._control = control
        self._faults = faults
        self._issued = 0
        self._posted = 0
        self._room = 0  # Operations below this can be posted without a look at the peers.
        self._unposted: deque[bytes] = deque()  # Notes for which the ring has no room yet.
        # Each entry holds its operation's buffers until the data has moved.
        self._pending: deque[tuple[Task, Plan, object]] = deque()
        self._steps: Steps | None = None  # What remains of the oldest one's transfer.
        _queues[id(self)] = self

    def submit(self, plan: Plan, buffers: object) -> Task:
        if not self._control.peers:
            # Nothing to wait for, and so no queue that Ctrl-C could leave half updated.
            deque(plan.transfer(0, True) or (), maxlen=0)
            return Task(self, -1, plan.header)
        index = self._issued
        self._issued = index + 1
        task = Task(self, index, plan.header)
        # A borrowed storage does not keep its segment, and so the peers' parts, mapped.
        for segment in plan.segments:
            buffers = buffers, segment()
        self._pending.append((task, plan, buffers))
        if self._posted == index < self._room:
            self._control.post(index, plan.note)
            self._posted = index + 1
        else:
            self._unposted.append(plan.note)
            self._post()
        self._faults.thread = get_ident()
        return task

    def run_until(self, task: Task, until_reusable: bool) -> None:
        """Work until `task` is done here. With `until_reusable`, peers must be done with it too."""
        if self._backend._failure is not None:
            self._backend._check_usable()
        index, reached_soon = task.index, self._control.reached_soon
        try:
            while self.done <= index:
                condition = self._advance()
                if condition is not None and not reached_soon(*condition):
                    self._block(self._pending[0][0], condition)
            if until_reusable and task.lent:
                if not reached_soon(DONE, index + 1):
                    self._block(task, (DONE, index + 1))
                task.lent = False
            # A rank that is behind reads now what its peers have already offered. They then find
            # their buffers returned, and can run ahead by a whole operation instead of in step.
            while self._pending and self._advance() is None:
                pass
        except BaseException as error:
            self._break(error)
            raise

    def drop_pending(self) -> None:
        self._pending.clear()
        self._steps = None

    def _block(self, task: Task, condition: Condition) -> None:
        backoff = Backoff(self._backend.group, _SPIN_SECONDS)
        while not self._control.reached(*condition):
            if not self._do_other_work():
                self._backend._check_usable()  # Another thread may have aborted it.
                self._faults.check_blocked(task.index, task.header, condition, backoff)

    def _break(self, error: BaseException) -> None:
        self._backend._fail(error)
        self.drop_pending()

    def _post(self) -> None:
        self._room = self._control.room_until()
        while self._unposted and self._posted < self._room:
            self._control.post(self._posted, self._unposted.popleft())
            self._posted += 1

    def _advance(self) -> Condition | None:
        """Take the oldest operation as far as it goes. Returns what it waits for, if anything."""
        control, index = self._control, self.done
        task, plan, _ = self._pending[0]
        if self._unposted:
            self._post()
        if self._steps is None:
            if self._posted <= index:
                return DONE, index - RING_SLOTS + 1
            if not control.reached(ISSUED, index + 1):
                return ISSUED, index + 1
            identical = control.all_posted(index, plan.common)
            if not identical:
                self._faults.check_headers(index, task.header)
            task.lent = identical and plan.shared
            self._steps = plan.transfer(index, identical)
        if self._steps is not None:
            if condition := next(self._steps, None):
                return condition
            self._steps = None
        if task.lent and control.words[0][ALARM]:
            self._faults.check_no_abort(task.header)
        self._pending.popleft()
        control.own_words[DONE] = self.done = index + 1
        return None

    def _do_other_work(self) -> bool:
        """Advance all of this thread's backends: a peer may wait for them in another order."""
        thread = get_ident()
        finished_any = False
        for queue in filter(None, (reference() for reference in _queues.valuerefs())):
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
