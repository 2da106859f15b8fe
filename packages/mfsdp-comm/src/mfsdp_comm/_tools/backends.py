"""`mfsdp-comm backends`."""

import json
import sys
from dataclasses import asdict, dataclass

import click
import torch

from mfsdp_comm import _registry
from mfsdp_comm._errors import SelectionError
from mfsdp_comm._tools.options import default_device_type, json_option


@dataclass(frozen=True)
class Status:
    name: str
    package: str | None  # With its version. None if it is not installed.
    state: str  # "usable", "unusable", "broken" or "missing".
    detail: str


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@json_option
def backends(names: tuple[str, ...], as_json: bool) -> None:
    """Show which backends are installed, and why each can or cannot run here.

    Exits with status 1 if an installed backend is broken, or one given by NAME cannot run.
    """
    known = sorted({*_registry.installed(), *_registry.VENDOR_PACKAGES})
    devices = dict.fromkeys(map(torch.device, (default_device_type(), "cpu")))
    statuses = [examine(name, list(devices)) for name in names or known]
    if as_json:
        click.echo(json.dumps({"backends": [asdict(status) for status in statuses]}))
    else:
        for status in statuses:
            package = f" ({status.package})" if status.package else ""
            click.echo(f"{status.name:<10} {status.state:<9} {status.detail}{package}")
    failures = {"unusable", "broken", "missing"} if names else {"broken"}
    sys.exit(int(any(status.state in failures for status in statuses)))


def examine(name: str, devices: list[torch.device]) -> Status:
    """The devices are tried in order, and the first one's refusal is the one quoted."""
    if name == "auto":
        return Status(name, None, "usable", "Chooses shm or torch.")
    package = _registry.package_of(name)
    try:
        backend = _registry.find(name)
        reasons = {device.type: backend.unavailable_reason(device) for device in devices}
    except Exception as error:
        detail = str(error) if isinstance(error, SelectionError) else repr(error)
        state = "broken" if name in _registry.installed() else "missing"
        return Status(name, package, state, detail)
    if usable := [device for device, reason in reasons.items() if reason is None]:
        own = ", ".join(sorted(backend.accelerated)) or "nothing"
        return Status(name, package, "usable", f"On {' and '.join(usable)}; accelerates {own}.")
    return Status(name, package, "unusable", reasons[devices[0].type] or "")
