import os
from unittest import mock

import pytest
from mfsdp_comm import CommunicationError
from mfsdp_comm_nccl._environment import Variable, provide
from mfsdp_comm_nccl._rccl_sdma import _uses_copy_engines

VARIABLES = [Variable("NEEDED", "2", essential=True), Variable("ADVISED", "1")]


def test_the_users_values_stand():
    with mock.patch.dict(os.environ, {"ADVISED": "0"}, clear=True):
        provide(VARIABLES, nccl_has_started=False)
        assert dict(os.environ) == {"NEEDED": "2", "ADVISED": "0"}


def test_nothing_is_set_once_it_is_too_late():
    with mock.patch.dict(os.environ, clear=True):
        with pytest.raises(CommunicationError, match="export NEEDED=2 ADVISED=1"):
            provide(VARIABLES, nccl_has_started=True)
        os.environ["NEEDED"] = "2"
        with pytest.warns(UserWarning, match="export ADVISED=1"):
            provide(VARIABLES, nccl_has_started=True)
        assert dict(os.environ) == {"NEEDED": "2"}


def test_policies_that_use_copy_engines():
    numbers = ["0", "1", "2", "3", "6", "-2147483648"]
    policies = [*numbers, "EFFICIENCY", "ZERO", "efficiency|zero", "NONZERO", "1|ZERO"]
    old, new = (
        [policy for policy in policies if _uses_copy_engines(policy, version)]
        for version in ((2, 28, 9), (2, 29, 7))
    )
    assert (old, new) == (["2"], ["2", "ZERO", "efficiency|zero"])
