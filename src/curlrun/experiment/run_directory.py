"""A run's directory. Nothing in it refers to its own path, so it can be moved."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import yaml
from filelock import FileLock, Timeout

from curlrun.config.registry import BUILT_IN_COMPONENTS
from curlrun.config.schema import COMPONENT_SECTIONS, Config, validate_settings
from curlrun.errors import CurlrunError
from curlrun.experiment.results import Results
from curlrun.serialization.files import read_json, remove_temporary_files, write_json, write_text
from curlrun.serialization.migrations import CURRENT_FORMATS, upgrade_document, uses_format_1_splitter
from curlrun.serialization.schemas import ENCODER_FILE_NAME, STATUS_FILE_NAME, Grid, RunStatus


class RunDirectory:
    def __init__(self, path: str | Path, is_new: bool = False) -> None:
        """A new run rejects a directory that already holds a run."""
        self.path = Path(path).expanduser()
        self.is_new = is_new
        self.config_file = self.path / "config.yaml"
        self.status_file = self.path / STATUS_FILE_NAME
        self.results_file = self.path / "results.json"
        self.encoder_file = self.path / ENCODER_FILE_NAME
        self.split_file = self.path / "split.safetensors"
        self.checkpoint_files = self.path / "checkpoint.safetensors", self.path / "checkpoint.previous.safetensors"
        self.objective_file = self.path / "objective.safetensors"
        self.initial_weights_file = self.path / "initial-weights.safetensors"  # of an extension, until it is trained
        self.grid_file = self.path / "grid.json"
        self.vectors_file = self.path / "vectors.txt"
        self.log_file = self.path / "run.log"
        self.page_file = self.path / "run.html"
        self.was_locked = False
        self._check_is_unused()

    @property
    def holds_run(self) -> bool:
        files = self.status_file, self.config_file, self.results_file, self.encoder_file, *self.checkpoint_files
        return any(file.exists() for file in files)

    @property
    def holds_weights(self) -> bool:
        return any(file.exists() for file in (self.encoder_file, self.initial_weights_file, *self.checkpoint_files))

    @property
    def is_finished(self) -> bool:
        """results.json alone is not enough: reporting follows it, and may have been interrupted."""
        return self.results_file.exists() and self.read_status().state in (None, "finished")

    def format_resume_command(self, config: Config | None) -> str:
        """The command repeats each custom `_target_`, because a run's directory cannot request an import."""
        targets = {section: getattr(config, section).target for section in COMPONENT_SECTIONS} if config else {}
        target_overrides = [
            f"{section}._target_={target}"
            for section, target in targets.items()
            if target not in ("auto", *BUILT_IN_COMPONENTS[section])
        ]
        return shlex.join(["python", "-m", "curlrun", f"resume={self.path}", *target_overrides])

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other processes."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise CurlrunError(f"Another process is running in {self.path}.") from None
        except OSError as error:
            raise CurlrunError(f"Could not write to {self.path}: {error.strerror}.") from error
        with lock:
            remove_temporary_files(self.path)
            self._check_is_unused()
            self.was_locked = True
            yield

    def _check_is_unused(self) -> None:
        if self.is_new and self.holds_run:
            config = None
            with suppress(CurlrunError):
                config = self.read_config()
            command = self.format_resume_command(config)
            raise CurlrunError(f"{self.path} already holds a run: choose another, or resume it with {command}")

    def read_status(self) -> RunStatus:
        return RunStatus(**_read_document("status", self.status_file)) if self.status_file.exists() else RunStatus()

    def update_status(self, **changes: Any) -> None:
        status = self.read_status().model_copy(update=changes)
        write_json(self.status_file, {"format": CURRENT_FORMATS["status"], **status.model_dump(exclude_none=True)})

    def read_results(self) -> Results:
        results = _read_document("results", self.results_file)
        return cast(Results, results | {"config": validate_settings(Config, results["config"]).to_dict()})

    def write_results(self, results: dict[str, object]) -> Results:
        write_json(self.results_file, {"format": CURRENT_FORMATS["results"], **results})
        return self.read_results()

    def read_grid(self) -> Grid:
        return validate_settings(Grid, _read_document("grid", self.grid_file))

    def write_grid(self, grid: Grid) -> None:
        write_json(self.grid_file, {"format": CURRENT_FORMATS["grid"], **grid.model_dump()})

    def read_config(self) -> Config:
        return validate_settings(Config, upgrade_document("config", self._read_raw_config(), self.config_file))

    def write_config(self, config: dict[str, Any]) -> None:
        versioned = {"format": CURRENT_FORMATS["config"], **config}
        write_text(self.config_file, yaml.safe_dump(versioned, allow_unicode=True, sort_keys=False))

    @property
    def predates_splitter(self) -> bool:
        """Whether the run began in format 1, and has not stored a split since."""
        return self.config_file.exists() and uses_format_1_splitter(self._read_raw_config())

    def _read_raw_config(self) -> dict[str, Any]:
        try:
            return dict(yaml.safe_load(self.config_file.read_bytes()))
        except FileNotFoundError:
            raise CurlrunError(f"{self.path} is not a run's directory: it has no {self.config_file.name}.") from None
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise CurlrunError(f"{self.config_file} is damaged.") from error


def _read_document(kind: str, path: Path) -> dict[str, Any]:
    try:
        return upgrade_document(kind, read_json(path), path)
    except CurlrunError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CurlrunError(f"{path} cannot be read ({type(error).__name__}: {error}).") from error
