"""What goes wrong when fine-tuning with stock FSDP2, on a real model under plain `fully_shard`."""

import copy

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import assert_same, on_ranks, sgd
from mfsdp_fsdp2 import fully_shard, load_safetensors, save_safetensors, unshard_model

transformers = pytest.importorskip("transformers")

import peft  # noqa: E402
from tiny_transformers import (  # noqa: E402
    TOLERANCE,
    assert_same_weights,
    backward_beside,
    build,
    lora,
    loss_of,
    tokens,
    train_beside,
)


def shard(model, **options):
    for module in list(model.modules()):
        if type(module).__name__ == "LlamaDecoderLayer":
            fully_shard(module, **options)
    return fully_shard(model, **options)


@torch.no_grad()
def assert_same_logits(model, plain):
    assert_same(model(tokens(9)).logits, plain(tokens(9)).logits, **TOLERANCE)


@on_ranks()
def test_an_optimizer_built_before_sharding_is_refused():
    model = build()
    optimizer = sgd(model.parameters())
    loss_of(shard(model), tokens(0)).backward()
    with pytest.raises(RuntimeError, match="Build the optimizer afterwards"):
        optimizer.step()


@on_ranks()
def test_an_optimizer_built_after_an_evaluation_trains():
    model, plain = shard(build()), build()
    assert_same_logits(model, plain)
    train_beside(model, plain)


@on_ranks()
def test_evaluating_stepping_and_evaluating_sees_the_new_weights():
    model, plain = shard(build()), build()
    optimizers = [sgd(each.parameters()) for each in (model, plain)]
    backward_beside(model, plain)
    assert_same_logits(model, plain)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_logits(model, plain)


@on_ranks()
def test_a_meta_model_loads_its_tied_key_and_names_its_unset_rotary_buffer(tmp_path):
    plain = build()
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path)
    dist.barrier()
    with torch.device("meta"):
        model = build()
    assert load_safetensors(shard(model), tmp_path) == []
    with pytest.raises(RuntimeError, match=r"rotary_emb\.inv_freq.*has not been given values"):
        model(tokens(0))
    for name, buffer in plain.named_buffers():
        model.get_buffer(name).copy_(buffer)
    train_beside(model, plain)


@on_ranks()
def test_lora_added_after_sharding_is_refused():
    model = peft.get_peft_model(shard(build()), lora())
    with pytest.raises(ValueError, match=r"lora_A.*added after fully_shard"):
        loss_of(model, tokens(0))


@on_ranks()
def test_ranks_seeded_differently_take_the_first_ranks_base_and_adapter():
    model = shard(peft.get_peft_model(build(seed=dist.get_rank()), lora()))
    train_beside(model, peft.get_peft_model(build(), lora()))


@on_ranks()
def test_tied_weights_stay_tied_without_grouping():
    model = shard(build())
    train_beside(model, build())
    assert model.lm_head.weight is model.model.embed_tokens.weight


@on_ranks()
def test_tied_weights_sharded_apart_are_refused():
    model = build()
    fully_shard(model.model.embed_tokens)
    with pytest.raises(ValueError, match=r"lm_head\.weight.*tied"):
        fully_shard(model)


@on_ranks()
def test_the_export_of_tied_weights_loads_with_from_pretrained(tmp_path):
    model, plain = shard(build()), build()
    train_beside(model, plain)
    if dist.get_rank() == 0:
        model.config.save_pretrained(tmp_path)
    save_safetensors(model, tmp_path)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), plain)


@on_ranks()
def test_merge_and_unload():
    model, plain = (peft.get_peft_model(build(), lora()) for _ in range(2))
    train_beside(shard(model), plain)
    assert_same_weights(unshard_model(model).merge_and_unload(), plain.merge_and_unload())


@on_ranks()
def test_resizing_embeddings_and_sharding_again():
    model, plain = shard(build()), build()
    train_beside(model, plain)
    for each in (unshard_model(model), plain):
        torch.manual_seed(0)
        each.resize_token_embeddings(41, mean_resizing=False)
    train_beside(shard(model), plain)
    assert model.lm_head.weight.shape == (41, 16)


@on_ranks()
def test_deepcopy():
    model, plain = shard(build()), build()
    train_beside(model, plain)
    with pytest.raises(Exception, match="unshard_model"):
        copy.deepcopy(model)
    reference, expected = copy.deepcopy(unshard_model(model)), copy.deepcopy(plain)
    train_beside(shard(model), plain)
    assert_same_logits(reference, expected)


@pytest.mark.parametrize("adafactor", ["torch.optim", "transformers.optimization"])
@pytest.mark.filterwarnings("ignore:.*gather")
@on_ranks()
def test_adafactor(adafactor):
    optimizer = pytest.importorskip(adafactor).Adafactor
    train_beside(shard(build()), build(), optimizer=optimizer)


@on_ranks()
def test_clipping_with_ignored_parameters():
    model, plain = build(), build()
    shard(model, ignored_params={model.model.norm.weight})
    backward_beside(model, plain)
    ignored = model.model.norm.weight.grad
    dist.all_reduce(ignored)
    ignored /= dist.get_world_size()
    actual, expected = (
        torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)
    )
    assert expected > 0.1
    assert_same(actual, expected, **TOLERANCE)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, **TOLERANCE)


@on_ranks()
def test_mixed_dtypes_in_one_block():
    model, plain = build(), build()
    for each in (model, plain):
        mlp = each.model.layers[0].mlp.double()
        mlp.register_forward_pre_hook(lambda module, args: args[0].double())
        mlp.register_forward_hook(lambda module, args, output: output.float())
    train_beside(shard(model), plain)
