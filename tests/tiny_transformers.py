"""Tiny real transformers models, and training one beside its unsharded twin."""

import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
from fsdp_harness import assert_same, sgd

TOLERANCE = {"atol": 2e-5, "rtol": 1e-4}
_SHARED = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
}
_CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    # Its files hold one tensor for each expert, and the model one for all.
    "mixtral": _DECODER | {"num_local_experts": 3},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
}


def build(kind="llama", seed=0, **changes):
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(kind, **_SHARED | _CONFIGS[kind] | changes)
    torch.manual_seed(seed)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=3, target_modules=["q_proj", "up_proj"])


def tokens(seed):
    return torch.randint(3, 37, (2, 6), generator=torch.Generator().manual_seed(seed))


def loss_of(model, batch):
    return model(input_ids=batch, labels=batch).loss


def backward_beside(model, plain, step=0):
    """`plain` takes every rank's batch."""
    size = dist.get_world_size()
    actual = loss_of(model, tokens(step * size + dist.get_rank()))
    actual.backward()
    expected = [loss_of(plain, tokens(step * size + rank)) for rank in range(size)]
    (sum(expected) / size).backward()
    assert_same(actual, expected[dist.get_rank()], "loss", **TOLERANCE)


def train_beside(model, plain, steps=2, optimizer=sgd):
    optimizers = [optimizer(each.parameters()) for each in (model, plain)]
    for step in range(steps):
        backward_beside(model, plain, step)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain)


def assert_same_weights(model, plain):
    expected = plain.state_dict()
    assert model.state_dict().keys() == expected.keys()
    for name, actual in model.state_dict().items():
        assert_same(actual, expected[name], name, **TOLERANCE)
