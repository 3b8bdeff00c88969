"""Start, resume, finish and replace a run. Only files that kdtool wrote, unedited, are replaced or deleted.

With `--overwrite`, the new run is written to `RunDirectory.pending`, and its files are moved into the run directory
when it has finished. The next `--resume` or `--overwrite` completes a move that was killed.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kdtool.deploy.exporters.checksum import is_own_export
from kdtool.models.source import CONFIG_FILE, WEIGHTS_FILE
from kdtool.recipe import iterate_differences
from kdtool.run_directory import FORMAT, RunDirectory
from kdtool.run_directory.manifest import back_up_file, compute_file_digest
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list
from kdtool.utils.files import (
    TEMPORARY_PREFIX,
    list_files,
    move_file,
    remove_path,
    write_text,
)
from kdtool.utils.interrupts import handle_interrupts


def get_active_run(run: RunDirectory) -> RunDirectory:
    """Return the directory that training writes to: that of an unfinished `--overwrite`, or else `run`."""
    return run.pending if run.pending.inputs.exists() else run


def _list_direct_files(directories: Sequence[Path]) -> list[Path]:
    return [path for directory in directories for path in sorted(directory.glob("*")) if not path.is_dir()]


def _list_run_files(run: RunDirectory) -> list[Path]:
    files = _list_direct_files([run.path, *run.list_directories()])
    return [file for file in files if file != run.manifest.path]


def _is_replaceable(run: RunDirectory, file: Path) -> bool:
    if file in run.list_exports():  # `kdtool export` also writes these, so each carries its own checksum
        return not file.is_symlink() and is_own_export(file)
    return run.manifest.is_unedited(file)


def _is_protected(run: RunDirectory, file: Path) -> bool:
    return file.exists(follow_symlinks=False) and not _is_replaceable(run, file)


def check_run_directory(
    run: RunDirectory, resume: bool, overwrite: bool, input_paths: Sequence[Path]
) -> None:
    """Raise `InputError` if a run that reads `input_paths` must not write to `run`."""
    if resume and overwrite:
        raise InputError("Specify --resume or --overwrite, not both.")
    if any(path.is_file() for path in (run.path, *run.path.parents)):
        raise InputError(f"--out '{run.path}' is a file, or is inside one. Specify a directory.")
    entries = run.list_existing_entries()
    for path in input_paths:
        if any(path.resolve().is_relative_to(entry.resolve()) for entry in entries):
            raise InputError(
                f"'{path}' would be overwritten by the run that reads it. Specify another --out."
            )
    is_resumable = get_active_run(run).inputs.exists()
    if not (is_resumable or (run.summary.exists() and run.recipe.exists())):
        if entries == [run.checkpoint_directory] and not any(run.checkpoint_directory.glob("[!.]*")):
            return  # left by a kill before the first write completed
        if entries:
            names = format_list(entry.relative_to(run.path) for entry in entries)
            raise InputError(f"'{run.path}' is not a run, but contains {names}. Specify another --out.")
        return
    if not (resume or overwrite):
        is_finished = get_active_run(run).summary.exists()
        state = "a finished run." if is_finished else "an unfinished run. Add --resume to continue it."
        raise InputError(
            f"'{run.path}' contains {state} Specify another --out, or replace it with --overwrite."
        )
    if resume and not is_resumable:
        raise InputError(f"'{run.path}' has no checkpoint to resume from. Specify another --out.")
    if not run.pending.summary.exists():  # otherwise old and new files are mixed until `lock_run_directory`
        _check_outputs(run, replaces_model=overwrite or run.pending.inputs.exists())


def _check_outputs(run: RunDirectory, replaces_model: bool) -> None:
    outputs = [run.summary, run.details, run.report, run.onnx, run.student / WEIGHTS_FILE]
    if replaces_model:
        outputs.append(run.student / CONFIG_FILE)
    if protected_files := [file for file in outputs if _is_protected(run, file)]:
        raise InputError(
            f"This run would replace {format_list(protected_files)}, which kdtool did not write, or which was "
            "edited. Rename or delete it, or specify another --out."
        )


@contextmanager
def lock_run_directory(run: RunDirectory) -> Iterator[None]:
    """Exclude other writers, and complete the move of a finished `--overwrite`."""
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.path / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing to '{run.path}'. Wait for it, or specify another --out."
        ) from None
    with lock:
        _publish_pending_run(run)
        yield


def write_entry(run: RunDirectory, path: Path) -> AbstractContextManager[Path]:
    """Return `Manifest.write_entry` for any entry of the run, including its exports."""
    return run.manifest.write_entry(path, partial(_is_replaceable, run))


def write_text_entry(run: RunDirectory, path: Path, text: str) -> None:
    with write_entry(run, path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def write_student(run: RunDirectory) -> Iterator[Path]:
    """Yield the directory to save the student in. An edited configuration stays if the weights are unchanged."""
    with write_entry(run, run.student) as directory:
        yield directory
        weights = run.student / WEIGHTS_FILE
        if weights.is_file() and compute_file_digest(weights) == compute_file_digest(
            directory / WEIGHTS_FILE
        ):
            for file in list_files(directory):
                if (run.student / file.name).exists():
                    file.unlink()


def _select_model_card_path(run: RunDirectory) -> Path:
    if not _is_protected(run, run.model_card):
        return run.model_card
    logger.info(
        f"'{run.model_card}' was edited, and is kept. The new model card is '{run.alternate_model_card}'."
    )
    return run.alternate_model_card


def write_model_card(run: RunDirectory, text: str) -> None:
    write_text_entry(run, _select_model_card_path(run), text)


def _check_resume_inputs(run: RunDirectory, inputs: dict[str, Any], defaults: dict[str, Any]) -> None:
    active_run = get_active_run(run)
    # The candidates of `--student auto` are only stored; the selected one is compared as `student.model`.
    old_inputs, new_inputs = ({**values, "candidates": None} for values in (active_run.read_inputs(), inputs))
    old_inputs.setdefault("student_weights", new_inputs.get("student_weights"))  # absent in older runs
    if differences := list(iterate_differences(old_inputs, new_inputs, defaults)):
        message = (
            f"Cannot resume '{run.path}': {'; '.join(differences)}.\nResume with the earlier data and settings "
            f"(--recipe {shlex.quote(str(active_run.recipe))}), or start a new run with another --out."
        )
        if active_run != run:
            message += f" To discard the unfinished --overwrite, delete '{active_run.path}'."
        raise InputError(message)


def _release_trainer_files(run: RunDirectory) -> None:
    """Prepare the files that the trainer rewrites without consulting the manifest."""
    run.manifest.record_files(_list_run_files(run))  # a run from release 0.4 has no digests yet
    metrics_files = run.list_metrics_files()
    directories = [
        path
        for path in run.list_directories()
        if path not in (run.student, run.teacher, run.checkpoint_directory)
    ]
    files = metrics_files + _list_direct_files(directories)
    for file in files:
        if run.manifest.is_edited(file) or (file in metrics_files and _is_protected(run, file)):
            back_up_file(file, keep_original=True)
    run.manifest.release_files(files)


def start_run(
    run: RunDirectory,
    inputs: dict[str, Any],
    defaults: dict[str, Any],
    recipe_text: str,
    training_digests: set[bytes],
    overwrite: bool,
) -> None:
    """Start a run, or verify that it resumes with its original `inputs`. Requires the lock."""
    inputs = {"format": FORMAT, **inputs}
    if overwrite and (get_active_run(run).inputs.exists() or run.summary.exists()):
        remove_path(run.pending.path)
        write_text(run.pending.inputs, json.dumps(inputs, indent=2))
    elif get_active_run(run).inputs.exists():
        _check_resume_inputs(run, inputs, defaults)
        _release_trainer_files(get_active_run(run))
    else:
        run.manifest.path.unlink(missing_ok=True)  # hidden, so it outlives `rm -r RUN/*`
        write_text(run.inputs, json.dumps(inputs, indent=2))
    active_run = get_active_run(run)
    for directory in {run.path, run.checkpoint_directory, active_run.path, *active_run.list_directories()}:
        for temporary_path in directory.glob(f"{TEMPORARY_PREFIX}*"):  # left by a kill
            remove_path(temporary_path)
    write_text_entry(active_run, active_run.recipe, recipe_text)
    with write_entry(active_run, active_run.training_digests) as temporary_path:
        temporary_path.write_bytes(b"".join(sorted(training_digests)))


def finish_run(run: RunDirectory, summary_json: str) -> None:
    """Write the summary, which marks the active run as finished, and let that run replace an earlier one."""
    active_run = get_active_run(run)
    with handle_interrupts():  # the first signal does not interrupt the move
        write_text_entry(active_run, active_run.summary, summary_json)
        _complete_manifest(active_run)
        _publish_pending_run(run)


def _complete_manifest(run: RunDirectory) -> None:
    run.manifest.record_files(_list_run_files(run), is_complete=True)


def _remove_obsolete_files(run: RunDirectory) -> None:
    """Leave only users' files, and replaceable files that the pending run has too. This step can be repeated."""
    pending = run.pending
    _complete_manifest(run)
    if pending.model_card.exists() and _select_model_card_path(run) != run.model_card:
        pending.manifest.record_replacements({pending.alternate_model_card: pending.model_card})
        move_file(pending.model_card, pending.alternate_model_card)
    # The summary is removed first, so that a mixture of two runs never counts as finished.
    for file in sorted(_list_run_files(run), key=lambda file: file != run.summary):
        has_replacement = (pending.path / file.relative_to(run.path)).exists()
        if _is_replaceable(run, file):
            if file == run.summary or not has_replacement:
                file.unlink()
        elif has_replacement or file == run.onnx or (file != run.model_card and run.manifest.is_edited(file)):
            back_up_file(file)
    for directory in run.list_directories():
        with suppress(OSError):  # missing, or not empty
            directory.rmdir()


def _publish_pending_run(run: RunDirectory) -> None:
    """Move the pending run into `run` if it has finished. The moved manifest marks the end of the removal."""
    pending = run.pending
    if not pending.summary.exists():
        return
    if pending.manifest.path.exists():
        _complete_manifest(pending)
        _remove_obsolete_files(run)
        move_file(pending.manifest.path, run.manifest.path)
    for file in sorted(_list_run_files(pending), key=lambda file: file == pending.summary):
        move_file(file, run.path / file.relative_to(pending.path))
    remove_path(pending.path)
