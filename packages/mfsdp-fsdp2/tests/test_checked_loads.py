"""`load_safetensors` gives the stored weights, or refuses on all ranks with nothing changed."""

import json
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import on_ranks, seeded, whole
from mfsdp_fsdp2 import fully_shard, load_safetensors
from safetensors.torch import save_file
from torch import nn

FP8 = torch.float8_e4m3fn


def build(dtype=torch.float32, **buffers):
    model = nn.Sequential(OrderedDict(first=nn.Linear(4, 6), last=nn.Linear(4, 32, bias=False)))
    model.last.weight = nn.Parameter(model.last.weight.to(dtype), requires_grad=False)
    for name, buffer in buffers.items():
        model.last.register_buffer(name, buffer)
    return model


def sharded(dtype=torch.float32, **buffers):
    return fully_shard(seeded(lambda: build(dtype, **buffers)))


def on_first_rank(write, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        write(*arguments)
    dist.barrier()


def store(folder, **changes):
    """Other weights than a sharded model's, with those of `last` changed, or dropped by None."""
    state = seeded(build, seed=1).state_dict() | {f"last.{k}": v for k, v in changes.items()}
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    on_first_rank(save_file, state, folder / "m.safetensors")
    return state


def local_values(model):
    state = model.state_dict().values()
    return [getattr(each, "_local_tensor", each).tolist() for each in state]


def assert_refused(model, path, cause, error=ValueError):
    before = local_values(model)
    for strict in (True, False):
        with pytest.raises(error, match=cause) as caught:
            load_safetensors(model, path, strict=strict)
        assert "strict" not in str(caught.value)
    assert local_values(model) == before


def codes(dtype, columns=4):
    return torch.ones(32, columns).to(dtype)


@on_ranks()
def test_quantized_weights_are_refused_by_a_plain_model(tmp_path):
    model, scale = sharded(), torch.ones(1)
    for changes in [
        {"weight": codes(FP8), "weight_scale_inv": scale},
        {"weight": codes(torch.float8_e5m2)},
        {"weight": codes(torch.int8), "SCB": scale},
        {"weight": codes(torch.int32)},
        {"weight": codes(torch.uint8, 2), "weight.absmax": scale},
        {"weight": None, "qweight": codes(torch.int32, 1), "scales": scale},
        {"weight": None, "weight_blocks": codes(torch.uint8, 2), "weight_scales": scale},
        {"weight": None, "weight_packed": codes(torch.int32, 1)},
        {"weight": None, "weight._data": codes(torch.int8)},
        # Codes that something has already cast.
        *({name: scale} for name in ("weight_scale", "weight_scale_inv", "scale_weight", "SCB")),
    ]:
        store(tmp_path, **changes)
        assert_refused(model, tmp_path, "quantized.*dequantize")


@on_ranks()
def test_casts_that_change_the_meaning_are_refused(tmp_path):
    for stored, wanted in [
        (torch.complex64, torch.float32),
        (torch.float32, torch.int8),
        (torch.float32, FP8),
        (torch.float8_e5m2, FP8),
        (torch.bool, torch.float32),
    ]:
        store(tmp_path, weight=codes(stored))
        assert_refused(sharded(wanted), tmp_path, f"'last.weight' is {stored} in .* but {wanted}")


@on_ranks()
def test_a_model_of_codes_loads_only_with_all_its_scales(tmp_path):
    for dtype in (FP8, torch.int8):
        store(tmp_path, weight=codes(dtype), gain=torch.full((1,), 3.0))
        assert_refused(sharded(dtype), tmp_path, "'last.gain', which may be its scale")
        model = sharded(dtype, gain=torch.ones(1))
        assert load_safetensors(model, tmp_path) == []
        assert model.last.gain == 3 and model.last.weight.to_local().float().eq(1).all()
        store(tmp_path, weight=codes(dtype))
        assert_refused(model, tmp_path, "'last.gain', which may be its scale")


@on_ranks()
def test_a_value_that_does_not_fit_on_one_rank_is_refused_on_all(tmp_path):
    for stored, value, wanted in [
        (torch.bfloat16, 70_000, torch.float16),
        (torch.float64, -1e300, torch.float32),
        (torch.int32, 128, torch.int8),
        (torch.int8, -1, torch.uint8),
    ]:
        weight = codes(stored)
        weight[-1, -1] = value
        store(tmp_path, weight=weight)
        assert_refused(sharded(wanted), tmp_path, f"model's {wanted} cannot hold")


@on_ranks()
def test_ordinary_conversions_and_extra_tensors_still_load(tmp_path):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    weight = torch.linspace(-60_000, 60_000, 128).view(32, 4)
    weight[0, :2] = torch.tensor([-torch.inf, 1e-12])
    buffers = {"mask": torch.tensor([True, False]), "count": torch.tensor(7)}
    extra = {"input_scale": torch.ones(1), "other.weight": codes(FP8), "other.SCB": torch.ones(1)}
    for stored in floats:
        state = store(tmp_path, weight=weight.to(stored), **buffers, **extra)
        for wanted in floats:
            model = sharded(wanted, mask=torch.zeros(2), count=torch.tensor(0, dtype=torch.int32))
            assert load_safetensors(model, tmp_path, strict=False) == []
            for name, tensor in model.state_dict().items():
                assert torch.equal(whole(tensor), state[name].to(tensor.dtype)), name


@on_ranks()
def test_masks_and_counts_that_were_stored_as_floats_load_if_they_are_whole(tmp_path):
    model = sharded(mask=torch.zeros(2, dtype=torch.bool), count=torch.tensor(0))
    mask, count = torch.tensor([1.0, 0.0]).half(), torch.tensor(7.0).half()
    store(tmp_path, mask=mask, count=count)
    load_safetensors(model, tmp_path)
    assert model.last.mask.tolist() == [True, False] and model.last.count == 7
    for changes in ({"mask": mask * 2, "count": count}, {"mask": mask, "count": count / 2}):
        store(tmp_path, **changes)
        assert_refused(model, tmp_path, "cannot hold")


@on_ranks()
def test_an_index_may_list_the_unstored_name_of_a_tied_weight(tmp_path):
    model, state = build(), store(tmp_path)
    model.again = nn.Linear(4, 32, bias=False)
    model.again.weight = model.last.weight
    index = {"weight_map": dict.fromkeys([*state, "again.weight"], "m.safetensors")}
    on_first_rank((tmp_path / "model.safetensors.index.json").write_text, json.dumps(index))
    assert load_safetensors(fully_shard(model), tmp_path) == []
    assert torch.equal(whole(model.again.weight), state["last.weight"])


@on_ranks()
def test_tied_weights_must_be_equal_in_the_file(tmp_path):
    model = build()
    model.again = nn.Linear(4, 32, bias=False)
    model.again.weight = model.last.weight
    fully_shard(model)
    state = seeded(build, seed=1).state_dict()
    state["again.weight"] = state["last.weight"].clone()
    on_first_rank(save_file, state, tmp_path / "m.safetensors")
    load_safetensors(model, tmp_path)
    state["again.weight"][-1, -1] += 1
    on_first_rank(save_file, state, tmp_path / "m.safetensors")
    assert_refused(model, tmp_path, "the model ties them")


@on_ranks()
def test_an_index_must_agree_with_its_files(tmp_path):
    model, state = sharded(), seeded(build, seed=1).state_dict()
    index = tmp_path / "model.safetensors.index.json"
    files = {name: f"{name}.safetensors" for name in state} | {
        "first.bias": "last.weight.safetensors"
    }
    for file in dict.fromkeys(files.values()):
        on_first_rank(save_file, {n: state[n] for n in state if files[n] == file}, tmp_path / file)

    def write(changes, encoding="utf-8"):
        weight_map = {name: file for name, file in (files | changes).items() if file}
        on_first_rank(index.write_text, json.dumps({"weight_map": weight_map}), encoding)

    for changes, cause in [
        ({"last.weight_scale": "last.weight.safetensors"}, "it is in none of them"),
        ({"first.bias": "first.weight.safetensors"}, "'first.bias' in .*first.weight"),
        ({"first.bias": None}, "'first.bias' in no file"),
    ]:
        write(changes)
        assert_refused(model, tmp_path, cause)
    write({"first.bias": "absent.safetensors"})
    assert_refused(model, tmp_path, "names .*absent.safetensors", FileNotFoundError)
    write({}, "utf-16")
    assert load_safetensors(model, tmp_path) == []
    assert torch.equal(whole(model.first.bias), state["first.bias"])


@on_ranks()
def test_headers_and_indexes_are_read_within_limits(tmp_path):
    model, junk = sharded(), b'{"a":[' + b"[]," * 1_400_000 + b"[]]}"
    for name, content, cause in [
        ("m.safetensors", len(junk).to_bytes(8, "little") + junk, "over the limit"),
        ("m.json", junk, "over the limit"),
        ("m.json", b"[" * 100_000, "nested too deeply"),
    ]:
        on_first_rank((tmp_path / name).write_bytes, content)
        assert_refused(model, tmp_path / name, f"{name}: .*{cause}")


@on_ranks()
def test_a_meta_tensor_outside_the_sharded_modules_is_found_before_any_load(tmp_path):
    model = seeded(build)
    fully_shard(model.first)
    model.last.to("meta")
    store(tmp_path)
    with pytest.raises(ValueError, match="outside any sharded module"):
        load_safetensors(model, tmp_path)
    assert torch.equal(whole(model.first.weight), seeded(build).first.weight)
