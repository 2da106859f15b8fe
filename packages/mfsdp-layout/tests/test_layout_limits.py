"""Damaged and oversized headers, indexes and JSON cost little, and the largest real ones open."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mfsdp_layout import GlobalLayout, _json_text
from mfsdp_layout._json_text import MAX_BYTES, MAX_DEPTH, MAX_STRINGS, MAX_VALUES, parse_json
from mfsdp_layout.models import ModelError, read_header, read_index, read_model

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
from mfsdp_layout._cli import main
sys.exit(main(["plan", sys.argv[1], "--world-size=8"]))
"""


def write(path, header, data=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    prefix = len(text).to_bytes(8, "little") if path.suffix == ".safetensors" else b""
    path.write_bytes(prefix + text + bytes(data))
    return path


def tensor(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def costliest():
    """As many strings and values as allowed, at four bytes a character."""
    pairs = ",".join(f'"🥐{n:014x}":0.5' for n in range(MAX_STRINGS - 2))
    rest = ",".join(["0.5"] * (MAX_VALUES - MAX_STRINGS - 2))
    return f'{{"a":[{rest}],{pairs}}}'.encode()


JUNK = {
    "too large": (lambda: b" " * MAX_BYTES + b"{}", "over the limit of 50,000,000"),
    "lists": (lambda: b'{"a":[' + b"[]," * 16_000_000 + b"[]]}", "2,600,000 values"),
    "strings": (lambda: b'{"a":[' + b'",",' * 12_000_000 + b"0]}", "1,600,000 strings"),
    "nesting": (lambda: b'{"a":' * 100_000, "nested too deeply, over 64 levels"),
    "costliest": (costliest, "the limit is 500,000"),
    "one name": (lambda: ('{"🥐' + "a" * (MAX_BYTES - 20) + '":[1]}').encode(), "1,000 characters"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize(
    "junk, name",
    [
        *((junk, "m.safetensors") for junk in JUNK),
        ("too large", "config.json"),
        ("lists", "m.json"),
    ],
)
def test_junk_is_refused_within_seconds_and_a_gibibyte(tmp_path, junk, name):
    make, cause = JUNK[junk]
    path = write(tmp_path / name, make())
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, path], capture_output=True, text=True, timeout=120
    )
    path.unlink()

    assert done.stderr.startswith(f"Error: {path}: ") and len(done.stderr) < 500
    assert cause in done.stderr


def test_300_000_tensors_open_from_one_file_and_its_index(tmp_path):
    stem = "language_model.model.layers.{}.mlp.experts.{}.down_proj.weight"
    names = [stem.format(*divmod(n, 5000)) for n in range(300_000)]
    file = "model-00001-of-00001.safetensors"
    header = {name: tensor([1, 1], 4 * n, 4 * n + 4) for n, name in enumerate(names)}
    write(tmp_path / file, header, 4 * len(names))
    index = write(tmp_path / "m.json", {"weight_map": dict.fromkeys(names, file)})

    assert index.stat().st_size > 30_000_000
    assert list(read_model(index).shapes) == names


def depth(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, items), default=0) if isinstance(value, dict | list) else 0


TEXT = st.text('[]{}",:\\é', max_size=5)
VALUES = st.recursive(TEXT, lambda each: st.lists(each) | st.dictionaries(TEXT, each), max_leaves=8)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
def test_brackets_in_strings_do_not_count_as_nesting(value, encoding):
    for _ in range(MAX_DEPTH - depth(value)):
        value = [value]

    assert parse_json(json.dumps(value, ensure_ascii=False).encode(encoding)) == value
    with pytest.raises(ValueError, match="nested too deeply"):
        parse_json(json.dumps([value], ensure_ascii=False).encode(encoding))


def test_strings_are_limited_in_a_layout_too(monkeypatch):
    monkeypatch.setattr(_json_text, "MAX_STRINGS", 2)
    with pytest.raises(ValueError, match="limit of 2 strings"):
        GlobalLayout.from_json('{"a": 1, "b": 2, "c": 3}')


@pytest.mark.parametrize(
    "header, cause",
    [
        ({"w": tensor([4, 4], 0, 16)}, "takes 64 bytes, but the header gives it 16"),
        ({"w": tensor([4], 0, 16, "BF16")}, "takes 8 bytes"),
        ({"a": tensor([4], 0, 16), "b": tensor([2], 8, 16)}, "should start at 16"),
        ({"w": tensor([4], -16, 0)}, "should start at 0"),
        ({"w": tensor([1] * 65, 0, 4)}, "65 dimensions"),
        ({"w": tensor([8], 0, 32)}, "truncated"),
    ],
)
def test_a_header_that_contradicts_itself_is_refused(tmp_path, header, cause):
    with pytest.raises(ModelError, match=rf"m\.safetensors: .*{cause}"):
        read_header(write(tmp_path / "m.safetensors", header, 16))


def test_an_index_of_too_many_files_is_refused(tmp_path):
    index = {"weight_map": {f"w{n}": f"{n}.safetensors" for n in range(100_001)}}
    with pytest.raises(ModelError, match="100,001 files"):
        read_index(write(tmp_path / "index.json", index))


def test_packed_empty_and_unknown_dtypes_have_shapes(tmp_path):
    header = {"new": tensor([3], 4, 9, "F13"), "none": tensor([0], 0, 0)}
    header["packed"] = tensor([2, 4], 0, 4, "F4")

    found = read_header(write(tmp_path / "m.safetensors", header, 9))

    assert found == {"new": ((3,), "F13"), "none": ((0,), "F32"), "packed": ((2, 4), "F4")}


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"w": ["a"]}}, b'{"wei'])
def test_a_bad_index_is_named(tmp_path, index):
    with pytest.raises(ModelError, match=r"index\.json: "):
        read_index(write(tmp_path / "index.json", index))
