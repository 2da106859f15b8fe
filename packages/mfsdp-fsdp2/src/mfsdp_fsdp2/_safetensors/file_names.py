"""What the names of the files in a Hugging Face model folder mean."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

INDEX = "model.safetensors.index.json"

# A variant, such as ".fp16", goes before the part's number, but after ".index".
_WEIGHTS = re.compile(
    r"(?:pytorch_(?=.*\.bin))?(?P<kind>model|adapter_model)(?P<variant>\..+?)??(?:-\d+-of-\d+)?"
    r"\.(?P<format>safetensors|bin)(?:\.index(?P<index_variant>\..+)?\.json)?"
    r"(?:\.partial)?"  # left by a failed save of an earlier release
)


def holds_weights(name: Path) -> bool:
    return name.suffix in (".safetensors", ".bin") and bool(_WEIGHTS.fullmatch(name.name))


def superseded(folder: Path, written: Collection[Path]) -> set[Path]:
    """The weight files of an earlier export that `written` replaces. Names are within `folder`."""
    exports = {export for name in written if (export := _export_of(name))}
    # Loaders would prefer earlier safetensors to new files of another format.
    exports |= {(*export[:-1], "safetensors") for export in exports}
    neighbours = (
        path.relative_to(folder)
        for parent in {export[0] for export in exports}
        for path in (folder / parent).glob("*")
    )
    return {name for name in neighbours if _export_of(name) in exports}


def _export_of(name: Path) -> tuple[Path, str, str | None, str] | None:
    if match := _WEIGHTS.fullmatch(name.name):
        variant = match["variant"] or match["index_variant"]
        return name.parent, match["kind"], variant, match["format"]
    return None


def check_not_half_replaced(file: Path) -> None:
    """Earlier releases renamed the new parts one by one, and the index last."""
    part = re.fullmatch(r"model-\d+(-of-\d+\.safetensors)", file.name)
    if (
        part
        and file.with_name(f"{INDEX}.partial").exists()
        and not file.with_name(f"{file.name}.partial").exists()
        and any(file.parent.glob(f"model-*{part[1]}.partial"))
    ):
        raise ValueError(
            f"A save into {file.parent} was cut short, and only some of its files are in place. "
            "To finish it, rename each .partial file there to the same name without .partial."
        )
