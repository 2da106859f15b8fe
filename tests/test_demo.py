"""The demo in examples/: its input checks, its losses, and resuming."""

import codecs
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import train
from demo.job import prepare
from demo.options import InputError, parse_options
from demo.text import Batches, read_text
from mfsdp_comm.testing import ranks

TEXT = "Zoë’s café opens at nine.\n\n\tIt sells 🥐 and 茶.\n"  # noqa: RUF001
SMALL = ["--batch-size", "6", "--context", "16", "--sample", "3"]


def run_demo(arguments):
    return train.train(prepare(parse_options(arguments)), torch.device("cpu"))


def losses_on(world_size, *arguments):
    arguments = [*SMALL, "--ranks", str(world_size), *map(str, arguments)]
    return ranks(world_size).run(run_demo, arguments)[0]


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    """Run the demo's entry point, and return the one line it stops with before starting ranks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train.launch, "torchrun", lambda *_: pytest.fail("Ranks were started"))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            train.main([*SMALL, *map(str, arguments)])
        assert re.fullmatch("Error: .+", stop.value.code)
        return stop.value.code

    return run


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A text of a few batches, so that a short run passes over it more than once."""
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text("".join(f"Day {day} brought {day**3} crows.\n" for day in range(11)))
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two Hugging Face folders with the same shapes and tied heads: `plain` and `dropout`."""
    import transformers
    from tiny_transformers import byte_tokenizer

    root = tmp_path_factory.mktemp("models")
    for name, dropout in [("plain", 0.0), ("dropout", 0.3)]:
        config = transformers.LlamaConfig(
            vocab_size=257,
            hidden_size=24,
            intermediate_size=37,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=32,
            tie_word_embeddings=True,
            attention_dropout=dropout,
        )
        torch.manual_seed(1)
        transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(root / name)
        byte_tokenizer().save_pretrained(root / name)
    return root


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding, mark",
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", codecs.BOM_UTF16_BE),
        ("utf-16-le", b""),
        ("utf-16-be", b""),
        ("utf-32-le", codecs.BOM_UTF32_LE),
        ("utf-32-be", codecs.BOM_UTF32_BE),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, mark, line_end):
    (tmp_path / "text").write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))

    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    "text",
    [
        "a",
        "é",
        "ZoëZoë",
        "茶",
        "one\n\ufefftwo é\n",
        "a b\n" * 60_000 + "é",
        "\x1b[31mred\x1b[0m\n",
    ],
    ids=lambda text: ascii(text[:8]),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_long_joined_and_coloured_texts_are_not_mistaken(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(encoding))

    assert read_text(tmp_path / "text") == text.replace("\ufeff", "")


def test_the_first_rank_names_the_encoding_that_was_guessed(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_bytes(TEXT.encode("utf-16-be"))
    monkeypatch.setenv("RANK", "0")
    read_text(tmp_path / "text")

    assert "as UTF-16-BE" in capsys.readouterr().out


def test_a_legacy_encoding_is_read_when_named(tmp_path):
    (tmp_path / "text").write_bytes(b"caf\xe9 \x80\r\n")

    assert read_text(tmp_path / "text", "cp1252") == "café €\n"
    with pytest.raises(InputError, match="'klingon' is no text encoding"):
        read_text(tmp_path / "text", "klingon")


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"tea\ncaf\xe9 au lait\n", "not UTF-8 text (byte 0xe9 on line 2)"),
        ("cut short".encode("utf-16")[:-1], "not UTF-16"),
        (b"SQLite format 3" + bytes(100), "NUL"),
        (b"x" * 96, "96 tokens, but one batch takes 97"),
    ],
)
def test_a_bad_file_gets_one_line(refusal, tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)

    assert cause in refusal("--data", "text")


def test_a_bad_path_gets_one_line(refusal, story):
    assert "absent.txt: No such file" in refusal("--data", "absent.txt")
    assert "not a regular file" in refusal("--data", story.parent)
    assert f"Cannot write in {story}" in refusal("--checkpoint", story)


def test_what_the_machine_lacks_gets_one_line(refusal):
    assert "Choose from auto, " in refusal("--backend", "pigeon")
    assert "needs a GPU" in refusal("--device", "cuda", "--ranks", 999, "--batch-size", 999)


def test_a_bad_model_gets_one_line(refusal, models, tmp_path):
    def without(pattern):
        folder = tmp_path / pattern.strip("*")
        return shutil.copytree(models / "plain", folder, ignore=shutil.ignore_patterns(pattern))

    assert "./absent is not a folder" in refusal("--model", "./absent")
    assert "Cannot load" in refusal("--model", without("config.json"))
    assert "model.safetensors" in refusal("--model", without("*safetensors"))
    assert "tokenizer" in refusal("--model", without("token*"))
    assert "at most 32 tokens" in refusal("--model", models / "plain", "--context", 33)
    (tmp_path / "config.json" / "config.json").write_text('{"model_type": "bert"}')
    assert "does not predict the next token" in refusal("--model", tmp_path / "config.json")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--ranks 3", "--batch-size 16 must be a multiple of the 3 ranks"),
        ("--unsharded --backend shm", "--unsharded takes one rank"),
        ("--export out", "--export needs --model"),
        ("--save-every 5", "--save-every needs --checkpoint"),
        ("--kill-at 3 --unsharded", "--kill-at needs a sharded run on two ranks"),
        ("--kill-at 3 --ranks 1", "--kill-at needs a sharded run on two ranks"),
        ("--kill-at 101", "past the last step, 100"),
        ("--steps 0", "not a positive integer"),
        ("--lr nan", "not a positive number"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        parse_options(arguments.split())

    assert cause in capsys.readouterr().err


def test_kill_at_is_refused_under_another_torchrun(capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="2"):
        parse_options(["--kill-at", "3"])

    assert "starts its own torchrun" in capsys.readouterr().err


def test_each_pass_deals_every_sequence_once_in_a_new_order():
    batches = Batches(torch.arange(25), batch_size=2, context=3, seed=0)
    first, second = (
        [row for step in steps for row in batches.for_step(step).tolist()]
        for steps in (range(1, 5), range(5, 9))
    )

    assert sorted(first) == sorted(second) == [list(range(n, n + 4)) for n in range(0, 24, 3)]
    assert first != second


def test_the_script_launches_itself_and_learns(tmp_path):
    command = [sys.executable, train.__file__, *SMALL, "--steps", "10"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)

    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+) .* tokens/s", done.stdout)]
    assert losses == pytest.approx(losses_on(1, "--unsharded", "--steps", 10), rel=1e-5)
    assert losses[-1] < losses[0] - 1
    assert re.search(r"over 2 ranks, backend (shm|torch)\n", done.stdout)
    assert re.search(r"memory per rank .*: \S+ MiB, \S+ MiB\nSample:\n.{12}", done.stdout)


def test_fine_tuning_and_its_export_equal_a_plain_loop(models, story, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = ["--model", models / "plain", "--data", story, "--steps", 4, "--lr", 0.01]
    losses = losses_on(2, *options, "--checkpoint", tmp_path / "state", "--export", tmp_path)

    model = AutoModelForCausalLM.from_pretrained(models / "plain", dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(tmp_path).encode(story.read_text())
    batches = Batches(torch.tensor(tokens), batch_size=6, context=16, seed=0)
    optimizer = torch.optim.AdamW(model.parameters())
    for step, found in enumerate(losses, start=1):
        optimizer.param_groups[0]["lr"] = 0.01 * step / 5
        loss = model(batches.for_step(step), labels=batches.for_step(step)).loss
        assert found == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert len(losses) == 4
    exported = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_a_resumed_run_continues_exactly(models, story, tmp_path):
    options = ["--model", models / "dropout", "--data", story, "--lr", 0.01, "--checkpoint"]

    whole = losses_on(2, *options, tmp_path / "whole", "--steps", 7)
    before = losses_on(2, *options, tmp_path / "parts", "--steps", 3, "--save-every", 2)
    after = losses_on(2, *options, tmp_path / "parts", "--steps", 7)

    assert (before, after) == (whole[:3], whole[3:])
    assert losses_on(2, *options, tmp_path / "parts", "--steps", 7) == []
    assert {path.name for path in (tmp_path / "parts").iterdir()} == {"latest.json", "step-7"}


def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    before = losses_on(2, "--checkpoint", tmp_path, "--steps", 2)
    after = losses_on(1, "--checkpoint", tmp_path, "--steps", 5)

    assert before + after == pytest.approx(losses_on(1, "--unsharded", "--steps", 5), rel=1e-5)


def test_a_checkpoint_of_another_run_is_refused(refusal, models, story, tmp_path):
    options = ["--data", story, "--checkpoint", tmp_path / "state"]
    losses_on(2, *options, "--model", models / "plain", "--steps", 2)
    same_name = shutil.copytree(models / "dropout", tmp_path / "plain")

    assert "another --model: plain" in refusal(*options)
    assert "another --model: plain" in refusal(*options, "--model", models / "dropout")
    assert "another --model: plain" in refusal(*options, "--model", same_name)
    options += ["--model", models / "plain"]
    assert "another --data" in refusal(*options, "--data", Path(__file__))
    assert "another --batch-size: 6, not 2" in refusal(*options, "--batch-size", 2)
    assert "already at step 2" in refusal(*options, "--steps", 1)
    assert "Raise --kill-at" in refusal(*options, "--kill-at", 2)
    (tmp_path / "state" / "step-2" / ".metadata").unlink()
    assert "is damaged" in refusal(*options)


def test_each_quantization_and_optimizer_flag_changes_the_run_and_learns():
    flags = [("--quantize", "mxfp8"), ("--quantize", "fp8")]
    flags += [("--optimizer", name) for name in ("adamw", "adamw8bit", "muon")]
    runs = [losses_on(2, "--steps", 4, *flag) for flag in flags]
    assert len({tuple(losses) for losses in runs}) == len(flags)
    assert all(losses[-1] < losses[0] for losses in runs)
