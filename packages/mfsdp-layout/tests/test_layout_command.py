"""`mfsdp-layout plan`, as a user runs it."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
from mfsdp_layout._cli import main

EXAMPLE = Path(__file__).parents[1] / "examples" / "qwen2.5-72b.json"
# Three blocks of 1,024 elements and a root of 2,048, none padded on 2 or 4 ranks.
SHAPES = {f"layers.{i}.weight": [64, 16] for i in range(3)} | {"embed.weight": [128, 16]}
BLOCK, ROOT, TOTAL = 1024, 2048, 5120


def safetensors_bytes(shapes, dtype="F32"):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(end)


def as_bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Write `files`, run the command on the first (or on `model`), and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(files, options="", model=None, fails=False):
        for name, content in files.items():
            Path(name).write_bytes(as_bytes(content))
        status = main(["plan", str(model or next(iter(files))), "--world-size=2", *options.split()])
        out, err = capsys.readouterr()
        assert (bool(status), bool(err), bool(out)) == (fails, fails, not fails), err
        return err if fails else json.loads(out) if "--json" in options else out

    return run


FIRST, SECOND = dict(list(SHAPES.items())[:1]), dict(list(SHAPES.items())[1:])
PARTS = {"a.safetensors": safetensors_bytes(FIRST), "b.safetensors": safetensors_bytes(SECOND)}
WEIGHT_MAP = dict.fromkeys(FIRST, "a.safetensors") | dict.fromkeys(SECOND, "b.safetensors")
INDEX = {"model.safetensors.index.json": {"weight_map": WEIGHT_MAP}}
WHOLE = safetensors_bytes(SHAPES)
WINDOWS_TEXT = json.dumps(SHAPES, indent=1).replace("\n", "\r\n")
SOURCES = {
    "shapes": ({"m.json": SHAPES}, None),
    "byte-order mark": ({"m.json": WINDOWS_TEXT.encode("utf-8-sig")}, None),
    "utf-16": ({"m.json": WINDOWS_TEXT.encode("utf-16")}, None),
    "safetensors": ({"m.safetensors": WHOLE}, None),
    "index": (INDEX | PARTS, None),
    "folder of parts": (PARTS | {"._a.safetensors": b"junk"}, "."),
    "folder with a second copy": (INDEX | PARTS | {"consolidated.safetensors": WHOLE}, "."),
    "tied head that was saved": (
        {
            "model.safetensors": safetensors_bytes(SHAPES | {"lm_head.weight": [128, 16]}),
            "config.json": {"tie_word_embeddings": True},
        },
        ".",
    ),
}


@pytest.mark.parametrize("files, model", SOURCES.values(), ids=SOURCES)
def test_every_source_gives_the_same_groups(run, files, model):
    report = run(files, "--json", model)

    assert report["parameters"] == TOTAL
    assert [(group["units"], group["shard_numel"]) for group in report["groups"]] == [
        (["layers.0", "layers.1", "layers.2"], BLOCK // 2),
        (["(root)"], ROOT // 2),
    ]


def test_a_published_config_gives_the_published_size(run):
    report = run({}, "--json --world-size 64 --block-size 32", EXAMPLE)

    assert report["parameters"] == 72_706_203_648
    assert [group["lanes"] for group in report["groups"]] == [2, 1]


@pytest.mark.parametrize(
    "options, changes",
    [
        ("", {}),
        ("--reduce-dtype float32", {"gradient_slot": 4 * ROOT}),
        ("--optimizer sgd", {"optimizer_state": 0}),
        ("--world-size 4 --replicas 2", {}),
        ("--strategy zero2", {"weight_slots": 2 * TOTAL, "gradient_slot": 0}),
        (
            "--strategy zero1",
            {"weight_slots": 2 * TOTAL, "gradient_slot": 0, "unreduced_gradients": 2 * TOTAL},
        ),
        (
            "--world-size 4 --replicas 2 --spread-optimizer",
            {
                "weights": 4 * TOTAL // 4,
                "gradients": 4 * TOTAL // 4,
                "optimizer_state": 8 * TOTAL // 4,
                "cached_weights": 2 * TOTAL // 2,
            },
        ),
        (
            "--whole-tensors",  # Two blocks go to rank 0; one and the root go to rank 1.
            {"weights": 4 * 3072, "gradients": 4 * 3072, "optimizer_state": 8 * 3072},
        ),
    ],
)
def test_memory_matches_a_count_by_hand(run, options, changes):
    expected = {
        "weights": 4 * TOTAL // 2,
        "gradients": 4 * TOTAL // 2,
        "optimizer_state": 8 * TOTAL // 2,
        "weight_slots": 2 * (ROOT + 2 * BLOCK),
        "gradient_slot": 2 * BLOCK,
        "unreduced_gradients": 0,
        "cached_weights": 0,
    } | changes

    used = run({"m.json": SHAPES}, f"--json {options}")["bytes_per_rank"]

    assert {key: used[key] for key in expected} == expected
    assert used["total"] == sum(expected.values())


def test_padding_is_counted_beside_fsdp2s_and_carries_no_optimizer_state(run):
    report = run({"m.json": {"a": [1, 40], "b": [1, 40], "c": [1, 40]}}, "--json --world-size 3")

    assert (report["padding"], report["fsdp2_padding"]) == (3 * 8, 3 * 80)
    assert report["bytes_per_rank"]["weights"] == 4 * 48
    assert report["bytes_per_rank"]["optimizer_state"] == 8 * 40


def test_it_says_whether_the_model_fits(run):
    assert "Fits in 80.00 GiB" in run({}, "--world-size 64 --device-gib 80", EXAMPLE)
    assert "Does not fit in 80.00 GiB" in run({}, "--world-size 8 --device-gib 80", EXAMPLE)


def test_the_terminal_chart_shows_who_holds_what(run):
    lines = run({"m.json": {"big": [3, 16], "small": [1, 16]}}).splitlines()

    assert lines[-3].endswith(f"|{'#' * 36}{' ' * 12}| ranks 0-1")
    assert lines[-2].endswith(f"|{' ' * 36}{'#' * 12}| rank 1")


def test_names_are_escaped_in_both_charts(run):
    out = run({"m.json": {'<b a="1">&\x1b\ud800é': [4, 4]}}, "--svg out.svg")

    shown = r'<b a="1">&\x1b\ud800é'
    assert shown in out
    assert shown in [element.text for element in ElementTree.parse("out.svg").iter()]


LLAMA = json.loads(EXAMPLE.read_text()) | {"model_type": "llama"}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 6}
BAD_INPUT = [
    ({"m.json": SHAPES}, "--world-size 0", "--world-size"),
    ({"m.json": SHAPES}, "--world-size 2.5", "'2.5' is not a valid integer"),
    ({"m.json": SHAPES}, "--block-size 0", "--block-size"),
    ({"m.json": SHAPES}, "--block-size 2 --whole-tensors", "not both"),
    ({"m.json": SHAPES}, "--replicas 3", "do not divide into 3 replicas"),
    ({"m.json": SHAPES}, "--spread-optimizer", "at least 2 replicas"),
    ({"m.json": SHAPES}, "--device-gib nan", "positive amount"),
    ({"m.json": SHAPES}, "--svg nowhere/out.svg", "nowhere/out.svg: No such file"),
    ({"m.json": {"w": [4, -1]}}, "", "m.json: Each dimension of 'w' must be at least 0"),
    ({"m.json": {"w": [4, 0.5]}}, "", "must be an integer, not 0.5"),
    ({"m.json": {"w": "4x4"}}, "", "must be a sequence"),
    ({"m.json": {}}, "", "holds no tensors"),
    ({"m.json": [1]}, "", "not a JSON object"),
    ({"m.json": b""}, "", "is empty"),
    ({"m.json": b'{"w": [4,'}, "", "Not valid JSON"),
    ({"m.json": b'{"w": [4], "w": [8]}'}, "", "'w' appears twice"),
    ({"m.json": b'{"\xe9": [4]}'}, "", "byte 2 is not UTF-8"),
    ({"m.bin": b"PK\x03\x04"}, "", "kind of file cannot be read"),
    ({"m.json": {"hidden_size": 8}}, "", "Unknown architecture: model_type is None"),
    ({"m.json": LLAMA | {"hidden_size": None}}, "", 'needs "hidden_size"'),
    ({"m.json": LLAMA | {"num_attention_heads": 0}}, "", "must be at least 1"),
    ({"m.json": LLAMA | {"num_hidden_layers": 10**9}}, "", "the limit is"),
    ({"m.json": LLAMA | {"mlp_bias": "false"}}, "", "true or false"),
    ({"m.json": SHAPES}, "--micro-batch 2", "--micro-batch has no effect without --seq-len"),
    ({"m.json": SHAPES}, "--no-checkpointing", "--checkpointing has no effect"),
    ({"m.json": SHAPES}, "--lora-targets q_proj", "no effect without --lora-rank"),
    ({"m.json": SHAPES}, "--seq-len 8", "--seq-len needs a language model"),
    ({"m.json": SHAPES}, "--tensor-parallel 2", "--tensor-parallel needs a language model"),
    ({"m.json": SHAPES}, "--shard-embedding", "not tied to the head"),
    ({"m.json": LLAMA}, f"--seq-len {10**30}", "--seq-len"),
    ({"m.json": LLAMA}, "--seq-len 8 --world-size 100000", "limit is 65,536 ranks"),
    ({"m.json": LLAMA | {"num_hidden_layers": 1001}}, "--seq-len 8", "limit is 1,000 blocks"),
    ({"m.json": LLAMA}, "--seq-len 8 --active-experts 2", "has no experts"),
    ({"m.json": LLAMA}, "--expert-parallel 2", "this model has none"),
    ({"m.json": LLAMA}, "--tensor-parallel 3", "must divide the world size"),
    ({"m.json": LLAMA}, "--world-size 16 --tensor-parallel 16", '"num_key_value_heads", 8'),
    ({"m.json": LLAMA}, "--lora-rank 8 --lora-targets q_proj,vproj", "names 'vproj'"),
    ({"m.json": MIXTRAL}, "--lora-rank 8", "Adapters on stacked experts"),
    ({"m.json": MIXTRAL}, "--seq-len 8", "Pass --active-experts, from 1 to 6"),
    ({"m.json": MIXTRAL}, "--seq-len 8 --active-experts 7", "from 1 to 6"),
    ({"m.json": MIXTRAL}, "--expert-parallel 4", "must divide the 2 data-parallel ranks"),
    ({"m.json": MIXTRAL}, "--world-size 4 --expert-parallel 4", "must divide dimension 0"),
    ({"m.json": MIXTRAL}, "--cut-experts --whole-tensors", "--cut-experts or --whole-tensors"),
    ({"m.safetensors": WHOLE[:5]}, "", "truncated"),
    ({"m.safetensors": WHOLE[:50]}, "", "truncated"),
    ({"m.safetensors": WHOLE[:-1]}, "", "truncated"),
    ({"m.safetensors": b"\xff" * 8 + WHOLE[8:]}, "", "header length"),
    ({"m.safetensors": b"version https://git-lfs"}, "", "Git LFS pointer"),
    ({"m.safetensors": WHOLE.replace(b"shape", b"shope")}, "", "no shape"),
    (INDEX, "", "a.safetensors: No such file"),
    (INDEX | PARTS | {"b.safetensors": PARTS["a.safetensors"]}, "", "has no such tensor"),
]


@pytest.mark.parametrize("files, options, cause", BAD_INPUT, ids=[case[2] for case in BAD_INPUT])
def test_bad_input_gets_one_line_with_the_cause(run, files, options, cause):
    (line,) = run(files, options, fails=True).splitlines()
    assert cause in line


def test_a_folder_must_hold_one_model(run):
    assert "no safetensors files and no config.json" in run({}, model=".", fails=True)
    assert "Another file also holds" in run(PARTS | {"c.safetensors": WHOLE}, model=".", fails=True)
