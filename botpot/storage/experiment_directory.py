"""The layout of an experiment directory, and access to its manifest and database."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import URL

from botpot.config.run_name import RunName
from botpot.db.address import DB_URL_VARIABLE
from botpot.db.connection import Database
from botpot.db.registry import has_experiment, is_outdated
from botpot.exceptions import InputError
from botpot.storage.manifest import FORMAT_VERSION, Manifest
lazy from botpot.db.migrations import upgrade_schema
lazy from botpot.storage.artifact_store import ArtifactStore

LOCK_FILE = ".botpot-lock"


class ExperimentDirectory:
    """The output directory of an experiment. It and the paths that it returns may not exist."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.manifest_file = self.path / "experiment.json"
        self.sqlite_file = self.path / "botpot.db"
        self.custom_file = self.path / "custom.pkl"
        """The pickled objects that were passed to an estimator and have no import path."""
        self.log_directory = self.path / "logs"
        self.slurm_directory = self.path / "slurm"
        """The batch scripts and their output."""
        self.job_name_file = self.slurm_directory / "job-name"
        self.ended_file = self.slurm_directory / "ended"
        """A marker that all runs have ended, so batch scripts can cancel the pending jobs."""
        self.profile_file = self.slurm_directory / "profile.json"

    def get_worker_log_file(self, worker_id: int, host: str) -> Path:
        """Return the path of the log that a worker's child processes write."""
        return self.log_directory / f"worker-{worker_id}-{_escape_name(host)}.log"

    def get_dataset_file(self, dataset_name: str) -> Path:
        """Return the path of the Parquet copy of a dataset."""
        return self.path / "data" / _escape_name(dataset_name) / "table.parquet"

    def get_schema_file(self, dataset_name: str) -> Path:
        """Return the path of a dataset's column types and formats."""
        return self.get_dataset_file(dataset_name).with_name("schema.json")

    def get_splits_file(self, dataset_name: str, split_seed: int) -> Path:
        """Return the path of a dataset's splits for `split_seed`."""
        return self.get_dataset_file(dataset_name).with_name(f"splits-{split_seed}.npz")

    def get_run_directory(self, run_name: RunName) -> Path:
        """Return the directory of a run's final model, tables and result."""
        dataset, method = _escape_name(run_name.dataset), _escape_name(run_name.method)
        return self.path / "runs" / dataset / method / f"seed-{run_name.seed}"

    def get_run_table_file(self, run_name: RunName, table_name: str) -> Path:
        """Return the path of one of a run's result tables, such as "trials"."""
        return self.get_run_directory(run_name) / f"{table_name}.parquet"

    def get_artifact_store(self, run_id: int) -> ArtifactStore:
        """Return the store of a run's fold models, out-of-fold predictions and checkpoints."""
        return ArtifactStore(self.path / "kept" / str(run_id))

    def get_model_file(self, run_name: RunName) -> Path:
        """Return the path of a run's final model."""
        return self.get_run_directory(run_name) / "model.pkl"

    def get_result_file(self, run_name: RunName) -> Path:
        """Return the path of a run's result. It is written after all of the run's other files."""
        return self.get_run_directory(run_name) / "result.json"

    def find_manifest(self) -> Manifest | None:
        """Return the manifest, or None if the directory has none."""
        return self.read_manifest() if self.manifest_file.exists() else None

    def read_manifest(self) -> Manifest:
        """Read and validate the manifest.

        Raises
        ------
        InputError
            If the manifest is missing or invalid, or has a format newer than `FORMAT_VERSION`.
        """
        try:
            stored = json.loads(self.manifest_file.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} is not an experiment's directory: {error}") from error
        if not (isinstance(stored, dict) and isinstance(stored.get("format"), int)):
            raise InputError(f'{self.manifest_file} is not botpot\'s: it has no integer "format"')
        if stored["format"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {stored['format']}, and this botpot reads up to"
                f" {FORMAT_VERSION}; upgrade botpot"
            )
        try:
            return Manifest.parse(stored, str(self.manifest_file))
        except InputError as error:
            raise InputError(
                f"{error}\nIt has been edited, or it is from a newer botpot; if so, upgrade botpot"
            ) from None

    @property
    def sqlite_address(self) -> str:
        """The URL of the SQLite database in this directory."""
        return str(URL.create("sqlite", database=str(self.sqlite_file)))

    def get_database(self, manifest: Manifest) -> Database:
        """Return the experiment's database, without connecting to it.

        For an external database, BOTPOT_DB_URL overrides the address in `manifest`. The variable
        can thus locate a database that has moved, and supply the password that `manifest` omits.
        """
        if manifest.database is not None:
            return Database(os.environ.get(DB_URL_VARIABLE) or manifest.database)
        if not self.sqlite_file.exists():
            raise InputError(f"the experiment's database, {self.sqlite_file}, is missing")
        return Database(self.sqlite_address)

    def verify_database(self, database: Database, manifest: Manifest) -> None:
        """Check that `database` contains this experiment, and migrate it if it is outdated."""
        needs_upgrade = database.execute_read(is_outdated)
        if not database.execute_read(lambda connection: has_experiment(connection, manifest.uid)):
            raise InputError(
                f"{database.display_address} does not hold the experiment in {self.path}, which was"
                f" started on {manifest.database or 'SQLite'}; set {DB_URL_VARIABLE} to the address"
                " of its database"
            )
        if needs_upgrade:
            database.execute_write(upgrade_schema)

    @contextmanager
    def open_database(self, manifest: Manifest) -> Iterator[Database]:
        """Yield the experiment's database after verifying it, and close it on exit."""
        with self.get_database(manifest) as database:
            self.verify_database(database, manifest)
            yield database

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the file lock that keeps other commands from initializing or submitting here."""
        with (self.path / LOCK_FILE).open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                message = f"{self.path} is on a file system with no locks: {error}"
                raise InputError(message) from error
            yield


def _escape_name(name: str) -> str:
    """Percent-encode `name` as one path component, which cannot refer outside its parent."""
    escaped = "".join(char if char.isalnum() else quote(char, safe=" ") for char in name)
    return escaped.replace(".", "%2E") if escaped.startswith(".") else escaped
