"""A Hugging Face causal model with its tokenizer, from the Hub or from a folder."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mfsdp_fsdp2
import torch
import torch.distributed as dist
import transformers
from mfsdp_fsdp2.integrations.pretrained import from_pretrained
from mfsdp_layout.models import read_json
from torch import nn

from .checkpoint import together
from .options import InputError


class Pretrained:
    def __init__(self, name: str, context: int) -> None:
        self.name = name
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise InputError(f"{name} is not a folder. Check the --model path.")
        if dist.is_torchelastic_launched():
            transformers.logging.disable_progress_bar()  # One bar per rank is noise.
        with explaining_failure(name):
            for file in (Path(name, "config.json"), Path(name, "tokenizer_config.json")):
                if file.exists():
                    read_json(file, allow_repeats=True)  # transformers sets no limit of size
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        check_config(name, self._config, context)
        # Given no tokenizer files, transformers builds a tokenizer that drops all text.
        if self._tokenizer.vocab_size <= len(self._tokenizer.all_special_ids):
            raise InputError(f"{name} has no tokenizer. Save the model's tokenizer beside it.")
        # The name tells a model from its fine-tuned twin; the digest, from an edited folder.
        settings, _ = transformers.PretrainedConfig.get_config_dict(name)
        settings.pop("_commit_hash", None)
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        self.identity = f"{Path(name).resolve().name} (config {digest[:8]})"

    def encode(self, text: str) -> torch.Tensor:
        # Not verbose: it would warn that the text is longer than the model's context.
        return torch.tensor(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def check_weights(self) -> None:
        """Download the weights once for all ranks, and see that they load."""
        self._load("auto")

    def build_model(self) -> nn.Module:
        return self._load(torch.float32)

    def _load(self, dtype: torch.dtype | str) -> nn.Module:
        kind = transformers.AutoModelForCausalLM
        with explaining_failure(self.name):
            # Hub kernels would be chosen for the CPU now, and for the device at the next eval().
            model = from_pretrained(kind, self.name, dtype=dtype, use_kernels=False)
        if getattr(model, "is_quantized", False):
            raise InputError(f"{self.name} is quantized. Give --model its unquantized weights.")
        return model

    def logits(self, model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, use_cache=False).logits

    def export(self, model: nn.Module, folder: Path) -> None:
        # The small files are written first and moved last, so a full disk cuts none of them short.
        draft = folder / "settings.partial"
        try:
            with together():
                if dist.get_rank() == 0:
                    shutil.rmtree(draft, ignore_errors=True)
                    for part in (model.config, model.generation_config, self._tokenizer):
                        part.save_pretrained(draft)
            mfsdp_fsdp2.save_safetensors(model, folder)
            if dist.get_rank() == 0:
                for file in [each for each in draft.rglob("*") if each.is_file()]:
                    os.renames(file, folder / file.relative_to(draft))
        except InputError as error:
            raise InputError(f"Cannot export to {folder} ({error}). Make room there.") from None
        finally:
            if dist.get_rank() == 0:
                shutil.rmtree(draft, ignore_errors=True)


def check_config(name: str, config: transformers.PretrainedConfig, context: int) -> None:
    # Transformers will load an encoder such as BERT as a "causal" model that sees its targets.
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = masked and not getattr(config, "is_decoder", False)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal or sees_ahead or config.is_encoder_decoder:
        raise InputError(
            f"{name} is a {config.model_type} model, which does not predict the next token. "
            "Give --model a causal language model."
        )
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < context:
        raise InputError(f"{name} takes at most {limit} tokens. Lower --context from {context}.")


@contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub, safetensors and tokenizers each raise their own kinds.
        reason = " ".join(str(error).split("\n")[0].split()).rstrip(".")
        cure = "Give --model a name on the Hub, or a folder with a config, tokenizer and weights."
        raise InputError(f"Cannot load {name}: {reason}. {cure}") from None
