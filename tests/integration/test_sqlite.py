"""Tests of the host and version checks that precede opening a SQLite database."""

import os
from pathlib import Path

import pytest
import support

from botpot.exceptions import InputError
from botpot.execution.status import read_status


def test_read_is_rejected_while_another_host_is_writing(tmp_path):
    directory = support.prepare_experiment(tmp_path)
    sqlite_file = directory.sqlite_file
    machine_file = Path(f"{sqlite_file}-machine")
    with directory.open_database(directory.read_manifest()) as writer:
        writer.execute_write(
            lambda connection: connection.exec_driver_sql("UPDATE botpot_runs SET width = 9")
        )
        assert read_status(directory)["runs"]
        machine_file.write_text("another-boot node7")
        with pytest.raises(InputError, match=r"node7 is using .*botpot db start"):
            read_status(directory)
        # A stale write-ahead log simulates a crash of the other host.
        os.utime(f"{sqlite_file}-wal", (0, 0))
        assert read_status(directory)["runs"]
    machine_file.write_text("another-boot node7")
    assert read_status(directory)["runs"]


def test_unsupported_sqlite_version_error_names_minimum_version(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(InputError, match=r"botpot needs 3\.35"):
        support.prepare_experiment(tmp_path)
