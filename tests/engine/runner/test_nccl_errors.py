"""What a user reads when NCCL does not start. `tests/cluster/test_nccl.py` has a real failure on a GPU."""

import pytest
import torch
from torch import distributed

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import RankPosition, Ranks
from twostroke.common.errors import SetupError
from twostroke.engine.distributed import collectives

CAUSE = "Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)"
FROM_TORCH_2_11 = f"NCCL error: unhandled system error\nncclSystemError: a call failed.\nLast error:\n{CAUSE}"
FROM_TORCH_2_16 = "Failed to initialize NCCL: unhandled system error"


@pytest.mark.parametrize("message", [FROM_TORCH_2_11, FROM_TORCH_2_16], ids=["2.11", "2.16"])
@pytest.mark.parametrize("hosts", [1, 2])
def test_the_cause_is_shown_once_and_ports_are_named_only_between_hosts(message, hosts, monkeypatch):
    def fail(*_, **__):
        raise distributed.DistBackendError(f"{message}\nException raised from create at NCCLUtils.cpp:93")

    monkeypatch.setattr(collectives, "_open_store", lambda _: None)
    monkeypatch.setattr(collectives, "_nccl_group", fail)
    monkeypatch.setattr(collectives, "_last_nccl_error", lambda: CAUSE)
    settings = EngineSettings(model_path="m", tp_size=2, nnodes=hosts)
    with pytest.raises(SetupError, match=r"rank 0 at 127\.0\.0\.1 cannot start NCCL") as raised:
        collectives.connect_ranks(settings, Ranks(0, 2), RankPosition(ranks=2), torch.device("cuda", 0))
    text = str(raised.value)
    assert text.count(CAUSE) == 1 and "NCCLUtils" not in text and "\n" not in text
    assert ("TCP port" in text) == (hosts == 2)
