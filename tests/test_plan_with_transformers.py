"""`mfsdp-layout plan` beside real models: its code shards them, and its byte counts are theirs."""

import contextlib
import functools
import io
import json

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import summary
from mfsdp_fsdp2.optim import AdamW8bit, MuonWithAdamW
from mfsdp_layout._cli import main
from mfsdp_layout._readers import from_transformers
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {
    "vocab_size": 160,
    "hidden_size": 64,
    "intermediate_size": 288,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 24, "num_key_value_heads": 4, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
CHANGES = {
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS | {"head_dim": 16},
    "deepseek_v3": LATENT | {"n_group": 1, "topk_group": 1},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32},
}
TOKENS = torch.arange(32).view(2, 16)
OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters()),
    "adamw8bit": lambda model: AdamW8bit(model.parameters()),
    "muon": lambda model: MuonWithAdamW(model, ns_steps=1),
}


def configure(family):
    return transformers.AutoConfig.for_model(family, **SIZES | CHANGES.get(family, {}))


def plan(path, flags):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["plan", str(path), "--json", "--seq-len=16", *flags.split()]) == 0
    return json.loads(out.getvalue())


def build(family, report):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(configure(family))
    if not report["lora_rank"]:
        return model
    targets = report["lora_targets"]
    targets = targets if targets == "all-linear" else targets.split(",")
    adapters = peft.LoraConfig(r=report["lora_rank"], target_modules=targets)
    return peft.get_peft_model(model.to(getattr(torch, report["frozen_dtype"])), adapters)


def split_matrices(model, mesh):
    for block in model.model.layers:
        styles = {
            name: RowwiseParallel() if name.endswith(("o_proj", "down_proj")) else ColwiseParallel()
            for name, module in block.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        parallelize_module(block, mesh, styles)


def split_experts(model, mesh):
    for block in model.model.layers:
        for name, stack in list(block.mlp.experts.named_parameters()):
            piece = distribute_tensor(stack.detach(), mesh, [Shard(0)])
            setattr(block.mlp.experts, name, torch.nn.Parameter(piece))
        block.mlp.experts.forward = functools.partial(run_experts, block.mlp.experts, mesh)


def run_experts(experts, mesh, hidden, chosen, shares):
    """The simplest expert parallelism: each rank runs its own experts on everyone's tokens."""
    rank, size, group = mesh.get_local_rank(), mesh.size(), mesh.get_group()
    hidden, chosen, shares = (
        all_reduce(torch.stack([each * (peer == rank) for peer in range(size)]), group=group)
        for each in (hidden, chosen, shares)
    )
    ups, downs = experts.gate_up_proj.to_local(), experts.down_proj.to_local()
    total = 0
    for index, (up, down) in enumerate(zip(ups, downs, strict=True), rank * len(ups)):
        gate, value = (hidden @ up.T).chunk(2, -1)
        share = (shares * (chosen == index)).sum(-1, keepdim=True)
        total = total + share * ((experts.act_fn(gate) * value) @ down.T)
    return all_reduce(total, group=group)[rank].to(hidden.dtype)


def gradient_norms(model):
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]
    return [each.norm().item() for each in whole]


def local_bytes(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes


def paste_and_train(family, report):
    model = build(family, report)
    model(TOKENS, labels=TOKENS).loss.backward()
    expected = gradient_norms(model)
    model.zero_grad()
    code = report["recommendation"]["code"]
    for words, call in (("tensor", "split_matrices"), ("expert", "split_experts")):
        code = code.replace(f"# Apply {words} parallelism over ", f"{call}(model, ")
    names = {"split_matrices": split_matrices, "split_experts": split_experts, "model": model}
    exec(code.replace(" here.", ")"), names)

    optimizer = OPTIMIZERS[report["optimizer"]](model)
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    assert gradient_norms(model) == pytest.approx(expected, rel=0.1)  # bf16 may reroute a token
    optimizer.step()

    states = [value for state in optimizer.state.values() for value in state.values()]
    held = summary(model)
    state_bytes = sum(local_bytes(each) for each in states if each.ndim)
    own = (held.weight_bytes, held.gradient_bytes, state_bytes)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    planned = tuple(
        report["bytes_per_rank"][k] for k in ("weights", "gradients", "optimizer_state")
    )
    if report["cpu_offload"]:
        assert max(map(sum, everyone)) == report["host_bytes_per_rank"]
    else:
        assert max(everyone, key=sum) == planned


@pytest.mark.parametrize(
    "family, flags",
    [
        ("llama", "--checkpointing --shard-embedding --block-size 16 --max-lanes 2"),
        ("llama", "--replicas 2 --spread-optimizer --strategy zero2 --optimizer adamw8bit"),
        ("llama", "--whole-tensors --optimizer muon"),
        ("llama", "--cpu-offload --strategy zero1"),
        ("llama", "--lora-rank 4"),
        ("llama", "--lora-rank 8 --lora-targets q_proj,down_proj,lm_head --optimizer adamw8bit"),
        ("qwen2", "--tensor-parallel 2"),
        ("mixtral", "--cut-experts --optimizer adamw8bit"),
        ("mixtral", "--lora-rank 4 --lora-targets q_proj,v_proj --frozen-dtype float32"),
        ("mixtral", "--expert-parallel 2"),
        ("mixtral", "--expert-parallel 2 --replicas 2"),
    ],
)
def test_the_pasted_code_shards_the_model_into_the_planned_bytes(family, flags, tmp_path):
    configure(family).save_pretrained(tmp_path)
    report = plan(tmp_path, f"--world-size 4 --strategy zero3 {flags}")

    assert report["recommendation"]["flags"] == ""
    ranks(4).run(paste_and_train, family, report)


def kept_bytes(model):
    """What autograd keeps of a forward without the loss, apart from the parameters."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(TOKENS, use_cache=False)
    for each in model.parameters():
        storages.pop(each.untyped_storage().data_ptr(), None)
    return sum(each.nbytes() for each in storages.values())


@pytest.mark.parametrize(
    "family, flags",
    [
        *((family, "") for family in ("llama", "qwen3", "gemma3_text", "mixtral", "deepseek_v3")),
        ("llama", "--lora-rank 2"),
    ],
)
def test_activations_are_what_autograd_keeps(family, flags, tmp_path, monkeypatch):
    # In this process, which has imported transformers already.
    monkeypatch.setattr(from_transformers, "ask_transformers", from_transformers.build_on_meta)
    configure(family).save_pretrained(tmp_path)
    report = plan(tmp_path, f"--world-size 1 --micro-batch 2 {flags}")

    planned = report["step_memory"]["without_checkpointing"]["activations"] - report["loss_bytes"]
    assert planned == pytest.approx(kept_bytes(build(family, report).bfloat16()), rel=0.1)


def test_an_unknown_architecture_is_built_without_the_code_that_it_names(tmp_path, monkeypatch):
    config = configure("gpt_oss")
    named = {"auto_map": {"AutoConfig": "transformers.Config"}, "attn_implementation": "./kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | named), "utf-8-sig")
    (tmp_path / "transformers.py").write_text("raise SystemExit('This ran.')")
    monkeypatch.chdir(tmp_path)

    report = plan(".", "--world-size 2")

    assert report["parameters"] == build("gpt_oss", report).num_parameters()
    assert "Fused attention is assumed" in report["notes"][0]
