"""Weights & Biases. It receives the config and metrics, never items, class names or paths, and cannot fail a run."""

import functools
import logging
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from curlrun.config.paths import strip_directories
from curlrun.config.schema import WandbConfig, abbreviate_key, flatten_keys
from curlrun.reporting.document import Plot, ReportSection
from curlrun.reporting.terminal import shorten_path

logger = logging.getLogger(__name__)
INIT_TIMEOUT_SECONDS = 30
FINISH_TIMEOUT_SECONDS = 60


def _suppress_errors(method: Callable[..., None]) -> Callable[..., None]:
    """Skip `method` if no W&B run is active, and log its exceptions instead of raising them."""

    @functools.wraps(method)
    def call_method(self: Tracker, *args: Any, **kwargs: Any) -> None:
        try:
            if self.run is not None:
                method(self, *args, **kwargs)
        except Exception as error:
            level = logging.DEBUG if self.has_failed else logging.WARNING
            logger.log(level, f"W&B failed ({error}). The run continues, and its directory is complete.", exc_info=True)
            self.has_failed = True

    return call_method


class Tracker:
    """A W&B run. Its methods do nothing if W&B is disabled, could not start, or has finished."""

    def __init__(
        self, settings: WandbConfig, directory: Path, name: str, config: dict[str, Any], run_id: str | None = None
    ) -> None:
        self.run: Any = None
        self.has_failed = False
        for mode in _list_modes(settings.mode):
            try:
                self.run = _start_run(mode, settings, directory, name, config, run_id)
                break
            except Exception as error:
                logger.warning(f"W&B could not start {mode} ({error}).")

    @_suppress_errors
    def log_step(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})  # W&B's built-in step restarts when an offline run resumes

    @_suppress_errors
    def log_summary(self, values: dict[str, Any]) -> None:
        self.run.summary.update({key.replace(".", "/"): value for key, value in flatten_keys(values).items()})

    @_suppress_errors
    def log_table(self, key: str, columns: list[str], rows: list[list[Any]]) -> None:
        self.run.log({key: _import_wandb().Table(columns=columns, data=rows)})

    def log_sections(self, sections: list[ReportSection]) -> None:
        """Log the tables of a report, with numbers in place of formatted cells."""
        tables = {f"{section.title}/{table.title}": table for section in sections for table in section.tables}
        for number, (title, table) in enumerate(tables.items(), 1):
            columns = table.get_numeric_columns()
            rows = [[title, *row] for row in zip(*columns.values(), strict=True)]
            self.log_table(f"{number:02}_{_create_slug(title)}", ["section", *columns], rows)

    @_suppress_errors
    def log_plots(self, plots: list[Plot], png_files: list[Path]) -> None:
        images = {
            f"plots/{number:02}_{_create_slug(plot.title)}": _import_wandb().Image(str(file), caption=plot.title)
            for number, (plot, file) in enumerate(zip(plots, png_files, strict=True), 1)
        }
        self.run.log(images)

    @_suppress_errors
    def finish(self, failed: bool = False) -> None:
        run = self.run
        self.run = None
        upload_advice = f"To upload: wandb sync {shlex.quote(str(shorten_path(Path(run.dir).parent)))}"
        message = f"W&B ran offline. {upload_advice}" if run.offline else f"W&B: {run.url}"
        try:
            run.finish(exit_code=int(failed))
        except TimeoutError:
            message = f"W&B did not answer for {FINISH_TIMEOUT_SECONDS} seconds. {upload_advice}"
        logger.info(message)


def format_job_name(name: str, swept_values: dict[str, Any]) -> str:
    """Return `name` followed by the values that distinguish this job from the others in its sweep."""
    values = {key: strip_directories(value, key) for key, value in swept_values.items()}
    return " ".join([name, *(f"{abbreviate_key(key)}={value}" for key, value in values.items() if value != name)])


def _create_slug(title: str) -> str:
    """Return `title` in the characters that the name of a W&B artifact allows."""
    return re.sub("[^A-Za-z0-9]+", "_", title)[:80].strip("_")


def _list_modes(mode: str) -> list[str]:
    """Return the W&B modes to try, in order."""
    mode = os.environ.get("WANDB_MODE", mode) if mode == "auto" else mode
    if mode == "disabled":
        return []
    if mode in ("auto", "online") and _is_logged_in():
        return ["online", "offline"]
    if mode == "online":
        logger.warning("You are not logged in to W&B (run `wandb login`), or have turned it off, so it runs offline.")
    return ["offline"]


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def _is_logged_in() -> bool:
    """Ask wandb whether it has an API key for its configured server. This sends no request."""
    wandb = _import_wandb()
    if wandb.run is not None:  # `login` does nothing while a run is active
        return not wandb.run.offline
    try:
        return wandb.login(prompt=False, verify=False)
    except Exception as error:
        logger.warning(f"W&B could not read your login ({error}).")
        return False


def _start_run(
    mode: str, settings: WandbConfig, directory: Path, name: str, config: dict[str, Any], run_id: str | None
) -> Any:
    wandb = _import_wandb()
    run = wandb.init(
        mode=None if mode == "online" and settings.mode == "auto" else mode,  # None respects `wandb offline`
        project=settings.project,
        entity=settings.entity,
        group=settings.group,
        name=name,
        id=run_id,
        resume="allow" if mode == "online" else None,
        config=strip_directories(config),
        dir=directory.resolve(),  # W&B's service process may have a different working directory
        reinit="create_new",  # does not finish a run that the caller has started
        settings=wandb.Settings(
            silent=True,
            console="off",  # the output may contain file names and class names
            save_code=False,
            disable_git=True,
            symlink=False,
            init_timeout=INIT_TIMEOUT_SECONDS,
            finish_timeout=FINISH_TIMEOUT_SECONDS,
            finish_timeout_raises=True,
            x_disable_meta=True,  # the metadata contains the command line and the working directory
            host="",
            x_save_requirements=False,
            x_disable_stats=mode == "offline",
        ),
    )
    run.define_metric("*", step_metric="step")
    return run
