"""The work of `nmgen compress`."""

import argparse
import hashlib
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import nmgen
from nmgen import Error
from nmgen._core import KernelTimes, WeightInfo, is_vacant, split_rule, write_folder
from nmgen._library import host_bytes
from nmgen._models.choice.recipes import Recipe
from nmgen._models.correction import usable_device
from nmgen._models.journal import FolderJournal
from nmgen._models.selection import quant_info
from nmgen.integrations.transformers.versions import require_supported

from .rehearsal import rehearse
from .source import Source
from .windows import windows_of

PLOT, RULES = "choice.svg", "choice.txt"


def compress(options: argparse.Namespace) -> None:
    require_supported()
    output: Path = options.output.resolve()
    if output.exists() and not is_vacant(output):
        raise Error(f"{options.output} exists already; name a folder that is new or empty")
    settings = _settings(options)
    device = usable_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    transformers.logging.disable_progress_bar()

    source = Source(options.model, options.trust_remote_code)
    length = min(options.window_tokens, source.most_tokens)
    calibration, held_out = windows_of(options.text, source.tokenizer, length, options.windows, options.held_out)
    source.require_known(torch.cat([calibration, held_out]))
    _say(f"Calibrating on {len(calibration)} windows of {calibration.shape[1]} tokens, with {len(held_out)} held out")

    model = source.model(options.dtype)
    unused, runs_in_blocks = rehearse(model, calibration, options.only, options.skip, device)
    if unused:
        more = f" and {len(unused) - 1} more" * (len(unused) > 1)
        _say(f"Skipping {unused[0]}{more}, which the model does not call on text")
        settings["skip"] = [*options.skip, *unused]
    output.parent.mkdir(parents=True, exist_ok=True)
    run = _fingerprint(model, settings, calibration)
    journal = FolderJournal(output.with_name(f"{output.name}.unfinished"), run, _Progress())
    batches, choice = calibration.split(1), None
    try:
        if options.max_loss or options.max_size:
            choice = _choice(model, batches, held_out.split(1), device, **settings, **_aims(options), _journal=journal)
            model, report = choice.model, choice.report
        elif runs_in_blocks:
            report = nmgen.sparsify_(model, **settings, calibration=batches, device=device, _journal=journal)
        else:
            report = _calibrated_whole(model, calibration, device, **settings, _journal=journal)
    finally:
        journal.remove_if_empty()

    def write(folder: Path) -> None:
        nmgen.save(model, folder)
        source.copy_companions(folder)
        if choice is not None:
            choice.plot(folder / PLOT)
            (folder / RULES).write_text(_as_arguments(choice), encoding="utf-8")
        source.restrict(folder)

    write_folder(output, write)
    journal.remove()
    print(report, flush=True)
    if choice is None:
        _say(f"Wrote {options.output}. Comparing it with the original")
        print(_comparison(model, source.model(options.dtype), held_out, device))
    else:
        _say(f"Wrote {options.output}, with the trade-off in {PLOT} and the rules in {RULES}")
        print(choice.comparison, choice, sep="\n")


def _by_glob(rules: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for glob, value in map(split_rule, rules):
        values.pop(glob, None)  # The last one decides.
        values[glob] = value
    return values


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments that decide the weights. Wrong text fails here, before a large model has loaded."""
    prune, quants = _by_glob(options.prune), _by_glob(options.quant)
    for pattern in prune.values():
        WeightInfo(1, 1, "bf16", pattern, "none")
    for quant in (*quants.values(), options.head or "none"):
        quant_info(quant)
    for recipe in [*options.among, options.max_size] if isinstance(options.max_size, str) else options.among:
        Recipe.parse(recipe)
    if options.gpu is not None:
        KernelTimes(options.gpu)
    given = {name: getattr(options, name) for name in ("head", "only", "skip")} | {"smooth": not options.no_smooth}
    return given | ({"prune": prune, "quant": quants, "permute": options.permute} if prune or quants else {})


def _aims(options: argparse.Namespace) -> dict[str, Any]:
    """A stopped run's measurements serve whatever these are."""
    given = {name: getattr(options, name) for name in ("max_loss", "max_size", "gpu", "among")}
    return given | {"batch": options.batch or 1}


def _calibrated_whole(model: Any, windows: Tensor, device: torch.device, **arguments: Any) -> nmgen.Report:
    try:
        return nmgen.sparsify_(model.to(device), calibration=windows.to(device).split(1), **arguments)
    except torch.OutOfMemoryError:
        _say(f"The blocks cannot run apart, and {device} has too little memory for them all, so they run on the CPU")
    return nmgen.sparsify_(model.cpu(), calibration=windows.split(1), device=device, **arguments)


def _choice(model: Any, calibration: Any, held_out: Any, device: torch.device, **arguments: Any) -> nmgen.Choice:
    try:
        return nmgen.choose(model.to(device), calibration, held_out, **arguments, _say=_say)
    except torch.OutOfMemoryError:
        _say(f"{device} has too little memory for the whole model, so that runs on the CPU")
    return nmgen.choose(model.cpu(), calibration, held_out, **arguments, device=device, _say=_say)


def _as_arguments(choice: nmgen.Choice) -> str:
    rules = {"--prune": choice.prune, "--quant": choice.quant}
    return "".join(
        f"{option} {shlex.quote(f'{glob}={value}')}\n" for option, own in rules.items() for glob, value in own.items()
    )


def _fingerprint(model: Any, settings: dict[str, Any], calibration: Tensor) -> str:
    described = nmgen.__version__, settings, calibration.shape, model.dtype, model.config.to_json_string()
    digest = hashlib.sha256(repr(described).encode())
    for tensor in (calibration, *model.state_dict().values()):
        digest.update(host_bytes(tensor).numpy().data)
    return digest.hexdigest()[:16]


def _comparison(model: Any, original: Any, windows: Tensor, device: torch.device) -> nmgen.Comparison:
    for layers, instead in (True, "the layers' costs are left out"), (False, "the models are compared on the CPU"):
        try:
            return nmgen.compare(model.to(device), original.to(device), windows.split(1), layers=layers)
        except torch.OutOfMemoryError:
            _say(f"{device} has too little memory, so {instead}")
    return nmgen.compare(model.cpu(), original.cpu(), windows.split(1))


class _Progress:
    def __init__(self) -> None:
        self._last_done, self._last_time = 0, time.monotonic()

    def __call__(self, done: int, total: int, was_kept: bool) -> None:
        now = time.monotonic()
        self._last_done *= done > self._last_done  # Choosing counts the layers several times.
        minutes = (now - self._last_time) / max(done - self._last_done, 1) * (total - done) / 60
        estimate = f", about {minutes:.0f} min left" if minutes >= 1 and self._last_done else ""
        _say(f"{done} of {total} layers{', kept from an earlier run' if was_kept else estimate}")
        self._last_done, self._last_time = done, now


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
