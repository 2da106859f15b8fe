"""A decision has one answer, whatever the order of the ranks and the state of the store."""

from unittest import mock

import pytest
import torch.distributed as dist
from mfsdp_comm.control import Decision


def test_the_first_answer_stands():
    store = dist.HashStore()
    early, late = Decision(store, 2), Decision(store, 2)
    early.consent()
    assert not early.is_made()
    assert not early.settle()
    late.consent()
    assert late.is_made() and not late.settle()


def test_a_consent_that_the_store_missed_raises_instead_of_leaving_peers_waiting():
    store = mock.Mock(wraps=dist.HashStore())
    store.add.side_effect = RuntimeError("injected")
    decision = Decision(store, 2)
    with pytest.raises(RuntimeError, match="injected"):
        decision.consent()
    store.compare_set.side_effect = [RuntimeError("injected"), mock.DEFAULT]
    assert not decision.settle()


@pytest.mark.parametrize("consents", [False, True])
def test_once_the_store_is_gone_a_rank_goes_by_its_own_consent(consents):
    calls = dict.fromkeys(("add", "check", "compare_set"), mock.Mock(side_effect=RuntimeError))
    decision = Decision(mock.Mock(**calls), 2)
    if consents:
        decision.consent()
    assert decision.is_made() and decision.settle() == consents
