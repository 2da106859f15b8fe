"""A sharded Llama feeds a Phi-3, whose projections are fused, and a tensor-parallel copy."""

import pytest
import torch
import torch.distributed as dist
from mfsdp_fsdp2 import fully_shard
from mfsdp_reshard import WeightSync
from sync_harness import FUSED, assert_same_bits, blank, fused, mesh_of, on_ranks, vllm_options

tiny = pytest.importorskip("tiny_transformers")

STEPS = 200
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": True}


def phi3():
    config = tiny.build("llama", **SIZES).config.to_dict()
    shared = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"]
    shared += [*SIZES, "bos_token_id", "eos_token_id", "pad_token_id"]
    config = tiny.transformers.Phi3Config(**{name: config[name] for name in shared})
    return tiny.transformers.Phi3ForCausalLM(config).bfloat16().eval()


def gathered(model):
    """The trainer's weights in bf16 on every rank, by DTensor's own means."""
    weights = [None]
    if model is not None:
        weights = [{n: each.full_tensor().bfloat16() for n, each in model.state_dict().items()}]
    dist.broadcast_object_list(weights, 0)
    return weights[0]


@on_ranks(4)
def test_both_servers_have_the_trainers_bits_after_every_step():
    """Ranks 0 and 1 train. Ranks 2 and 3 hold a Phi-3 each, and half of the other copy."""
    rank, mesh = dist.get_rank(), mesh_of(0, 1)
    model, source, whole, half, options = None, {}, {}, {}, {}
    if rank < 2:
        model = tiny.build("llama", **SIZES)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        optimizer, source = torch.optim.AdamW(model.parameters(), lr=1e-4), model.state_dict()
    weights = gathered(model)
    if rank >= 2:
        server = phi3()
        whole, half = server.state_dict(), blank(fused(weights, rank - 2, 2, 1, 64))
        half["lm_head.weight"] = half["model.embed_tokens.weight"]
        options = vllm_options(rank - 2, 2, 1, lm_head=0)
    to_phi3 = WeightSync(source, whole, deltas=True, fused=FUSED)
    to_halves = WeightSync(source, half, deltas=True, atomic=True, **options)

    sent = []
    for step in range(1, STEPS + 1):
        if rank < 2:
            tiny.loss_of(model, tiny.tokens(2 * step + rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
            source = model.state_dict()
        sent.append(
            (to_phi3.run(source, whole).bytes_moved, to_halves.run(source, half).bytes_moved)
        )
        weights = gathered(model)
        assert to_phi3.version == to_halves.version == step
        if rank >= 2:
            assert_same_bits(server.state_dict(), fused(weights))
            assert_same_bits(half, fused(weights, rank - 2, 2, 1, 64))

    for dense, *deltas in zip(*sent, strict=True):
        assert max(deltas) < dense and len(set(deltas)) > 10
    if rank >= 2:
        llama = tiny.build("llama", **SIZES).eval()
        llama.load_state_dict(weights)
        tokens = tiny.tokens(0)
        # Cast to bf16, the rotary frequencies are rounded too.
        server.model.rotary_emb = llama.model.rotary_emb
        torch.testing.assert_close(server.float()(tokens).logits, llama(tokens).logits)
