"""Raises KeyboardInterrupt at each line of the engine in turn, and checks what is left."""

import contextlib
import sys
from pathlib import Path

import mfsdp_comm
import mfsdp_fsdp2
import torch
import torch.distributed as dist

ENGINE, COMM = (str(Path(package.__file__).parent) for package in (mfsdp_fsdp2, mfsdp_comm))


class Tracer:
    """Lists each line that runs, with how often it has. Interrupts once, on reaching `target`."""

    def __init__(self, target=None):
        self.counts, self.target, self.has_fired = {}, target, False
        self.is_on = True
        # An interrupt inside a backend breaks it, unless the rank has no peers.
        self._folders = (ENGINE, COMM) if dist.get_world_size() == 1 else ENGINE

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(self._folders):
            return None
        if event == "line" and self.is_on:
            # The offset tells the two visits to a `with` line apart.
            line = (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
            count = self.counts[line] = self.counts.get(line, 0) + 1
            if (line, count) == self.target:
                self.has_fired, self.is_on = True, False
                raise KeyboardInterrupt
        return self

    def run(self, action):
        try:
            sys.settrace(self)
            action(self)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
            self.is_on = False
        return self

    def follow_into_backward(self, loss):
        """A device runs backward on a thread of its own, which needs the tracer too."""
        loss.register_hook(lambda _: sys.settrace(self))
        return loss


def moments(action, seen):
    """The first and last time that `action` runs each line, on all ranks alike, unless `seen`."""
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, Tracer().run(action).counts)
    common = [(line, n) for line, n in counts[0].items() if all(c.get(line) == n for c in counts)]
    new = [(line, n) for line, n in common if line not in seen]
    seen.update(line for line, _ in new)
    return [(line, count) for line, n in new for count in sorted({1, n})]


@contextlib.contextmanager
def naming(moment):
    try:
        yield
    except Exception as error:
        (file, line, _), count = moment
        raise AssertionError(f"After Ctrl-C at {file}:{line}, on visit {count}") from error


def assert_main_weights(model, parameters):
    """`parameters` are the sharded ones by name, taken before any forward."""
    state = model.state_dict()
    for name, parameter in parameters.items():
        assert type(state[name]) is type(parameter), name
        assert torch.equal(state[name].to_local(), parameter.detach().to_local()), name


def sweep(twins, action, seen, prepare=lambda: None):
    """After each interruption of `action`, the next step must equal the unsharded run's.

    `action` leaves the weights as they are. Lines in `seen` are skipped, and the others added.
    Returns the names of the files that were interrupted.
    """
    parameters, files = dict(twins.model.named_parameters()), set()

    def step():
        twins.zero_grad()
        twins.backward()
        twins.assert_gradients()
        twins.zero_grad()
        prepare()

    step(), step()
    for moment in moments(action, seen):
        with naming(moment):
            if not files:
                step()
            if Tracer(moment).run(action).has_fired:
                files.add(Path(moment[0][0]).name)
            assert torch.is_grad_enabled()
            assert_main_weights(twins.model, parameters)
            step()
    twins.train(1)
    return files
