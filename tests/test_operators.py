"""Each of torch's operators is right on sharded tensors, or raises on every rank.

By default this takes a few samples. MFSDP_TEST_SAMPLES=all takes every sample of every operator,
and a number takes that many of each. MFSDP_TEST_OPERATORS is a regular expression for their names.
"""

import collections
import os
import random
import re
import sys

import pytest
from mfsdp_comm.testing import RankError, RankPool

SAMPLES = os.environ.get("MFSDP_TEST_SAMPLES")
PATTERN = os.environ.get("MFSDP_TEST_OPERATORS")
# Conjugates; offsets, resizing and several results; undeclared writes; other forms of out=.
ONCE_WRONG = [
    *("mul", "sgn", "vdot", "addmv", "cumprod", "polar", "cholesky", "fft.hfftn", "fft.ihfft"),
    *("as_strided", "addbmm", "aminmax", "frexp", "std_mean", "split_with_sizes_copy"),
    *("nn.functional.batch_norm", "_batch_norm_with_update", "nn.functional.rrelu"),
    *("polygamma.polygamma_n_0", "linalg.matrix_rank", "linalg.lu_solve", "_foreach_add"),
]
OTHERS_BY_DEFAULT = 20
LEAST_SHARE_RIGHT = 0.8  # of each form of call


def operator_names():
    import operator_sweep

    return list(operator_sweep.OPERATORS)


def sweep(*arguments):
    import operator_sweep

    return operator_sweep.sweep(*arguments)


@pytest.fixture
def pool(mesh_ndim):
    """Ranks of its own, since importing torch's samples changes a process."""
    with RankPool(2 * mesh_ndim, timeout=600 if SAMPLES else 120, group_timeout=60) as ranks:
        yield ranks


def choose(names, mesh_ndim):
    if SAMPLES or PATTERN:
        return [name for name in names if re.search(PATTERN or "", name)]
    others = [name for name in names if name not in ONCE_WRONG]
    return ONCE_WRONG + random.Random(mesh_ndim).sample(others, OTHERS_BY_DEFAULT)


def verdicts_of(pool, name, mesh_ndim):
    most = sys.maxsize if SAMPLES == "all" else int(SAMPLES or 1)
    try:
        by_rank = pool.run(sweep, name, mesh_ndim, most)
    except RankError as error:
        yield ("", "", "crash or hang"), "wrong", str(error)
        return
    for case in by_rank[0]:
        found = dict(each.get(case, ("skipped", "")) for each in by_rank)
        if len(found) > 1 or "wrong" in found:
            yield case, "wrong", str(found)
        else:
            yield case, *found.popitem()


@pytest.mark.timeout(0 if SAMPLES else 300)  # each operator has the pool's limit
@pytest.mark.parametrize("mesh_ndim", [1, 2], ids=["1-D", "2-D"])
def test_operators_are_right_or_raise(pool, mesh_ndim):
    by_form, right, wrong = collections.defaultdict(collections.Counter), set(), []
    names = choose(pool.run(operator_names)[0], mesh_ndim)
    for name in names:
        for case, verdict, reason in verdicts_of(pool, name, mesh_ndim):
            by_form[case[-1]][verdict] += 1
            if verdict == "right":
                right.add(name)
            else:
                print(verdict, name, case, reason, flush=True)
            if verdict == "wrong":
                wrong.append(f"{name} {case}: {reason}")
    print(dict(sum(by_form.values(), collections.Counter())))

    assert not wrong, "\n".join(wrong)
    assert right >= set(ONCE_WRONG) & set(names)
    for form, counts in by_form.items():
        assert counts["right"] >= LEAST_SHARE_RIGHT * counts.total(), (form, counts)
