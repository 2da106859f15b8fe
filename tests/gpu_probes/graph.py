"""A whole step in a CUDA graph, captured as for any other torch model."""

import torch
from fsdp_harness import assert_same, batch, square_loss

from .training import make_twins

WARM_UP_STEPS = 3
REPLAYS = 4


def captured_step(rank, engine):
    device, gpu = rank.join(), rank.gpu

    def capturable(parameters):
        # A large epsilon, or Adam would blow up rounding errors in gradients near zero.
        return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, capturable=True)

    def step(model, optimizer):
        loss = square_loss(model, x, 0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    twins = make_twins(device, engine, optimizer=capturable)
    x, side = batch().to(device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        for _ in range(WARM_UP_STEPS):
            step(twins.model, twins.optimizer)
    gpu.current_stream().wait_stream(side)
    for _ in range(WARM_UP_STEPS):
        step(twins.plain, twins.plain_optimizer)

    graph = gpu.CUDAGraph()
    with gpu.graph(graph):
        loss = step(twins.model, twins.optimizer)
    for replay in range(REPLAYS):
        x.copy_(batch(1 + replay))
        expected = step(twins.plain, twins.plain_optimizer)
        # Stock FSDP2's root would go on using the weights that it gathered here.
        if evaluates := replay % 2 and engine == "mfsdp":
            with torch.no_grad():
                twins.model(x)  # The replay runs no Python, and makes any weights kept here stale.
        graph.replay()
        assert_same(loss, expected, f"the loss of replay {replay}")
        if evaluates:
            with torch.no_grad():
                assert_same(twins.model(x), twins.plain(x), "an evaluation after a replay")
        twins.assert_weights()
    twins.train(1)
