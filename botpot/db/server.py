"""A private PostgreSQL server that is contained in one directory and needs no root privileges."""

import fcntl
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

from botpot.db.address import ENDPOINT_FILE, Endpoint, get_password_file, read_endpoint
from botpot.exceptions import DatabaseUnavailableError, InputError
from botpot.files import write_atomically

ROLES = ("botpot", "botpot_reader")
"""The read-write role and the read-only role, which ``roles.sql`` creates."""
STOP_TIMEOUT_SECONDS = 120
START_LOCK_TIMEOUT_SECONDS = 2
"""How long `start` waits for the lock, which `is_running` in another process holds briefly."""
POLL_INTERVAL_SECONDS = 0.05


class PrivateServer:
    """A PostgreSQL server whose data, log, endpoint and generated passwords are in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self.log_file = self.directory / "server.log"
        self._data_directory = self.directory / "data"
        self._pid_file = self._data_directory / "postmaster.pid"

    def is_running(self) -> bool:
        """Return whether the server is running on any machine that shares `directory`."""
        if not (self.directory / "lock").exists():
            return False
        lock = self._acquire_lock()
        if lock:
            lock.close()
        return lock is None

    def create_directory(self) -> None:
        """Create `directory` if it is missing, with permissions that keep other users out."""
        # Under root, PostgreSQL runs as another user, who must be able to traverse the directory.
        mode = 0o711 if os.geteuid() == 0 else 0o700
        self.directory.mkdir(mode=mode, parents=True, exist_ok=True)

    def start(
        self, *, host: str | None = None, port: int | None = None, job_id: str | None = None
    ) -> subprocess.Popen[bytes]:
        """Start the server, and return its process once it accepts connections.

        The first start also creates the database and its roles.

        Parameters
        ----------
        host
            The address to listen on. The default is this machine's host name.
        port
            The TCP port to listen on. The default is any free port.
        job_id
            The SLURM job that is dedicated to the server, which is recorded in the endpoint.
        """
        try:
            self.create_directory()
            lock = self._acquire_lock(START_LOCK_TIMEOUT_SECONDS)
            if lock is None:
                raise InputError(f"a server is already running in {self.directory}")
            with lock:
                self._initialise_data()
                return self._launch_process(lock, host or socket.gethostname(), port, job_id)
        except OSError as error:
            raise InputError(f"cannot start a server in {self.directory}: {error}") from error

    def run_in_foreground(self, **options: Any) -> int:
        """Start the server with the `options` of `start`, wait for it, and return its exit code.

        SIGINT, SIGTERM and SIGUSR2 shut the server down cleanly.
        """
        process = self.start(**options)
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            # SIGINT selects PostgreSQL's fast shutdown, which does not wait for clients.
            signal.signal(signal_number, lambda *_: process.send_signal(signal.SIGINT))
        exit_code = process.wait()
        self.wait_until_stopped(timeout_seconds=0)
        return exit_code

    def stop(self) -> None:
        """Stop the server if it is running, and wait until it has exited.

        Raises
        ------
        InputError
            If the server is still starting, or runs on another machine.
        """
        if self.is_running():
            endpoint = read_endpoint(self.directory)
            if endpoint is None or endpoint.machine != socket.gethostname():
                state = f"runs on {endpoint.machine}; stop it there" if endpoint else "is starting"
                raise InputError(f"the server in {self.directory} {state}")
            os.kill(int(self._pid_file.read_text().split()[0]), signal.SIGINT)
            self.wait_until_stopped()

    def wait_until_stopped(self, timeout_seconds: float = STOP_TIMEOUT_SECONDS) -> None:
        """Wait until all of the server's processes have exited, then delete its endpoint file.

        Raises
        ------
        DatabaseUnavailableError
            If the server is still running after `timeout_seconds`, unless that is 0.
        """
        if lock := self._acquire_lock(timeout_seconds):
            with lock:
                (self.directory / ENDPOINT_FILE).unlink(missing_ok=True)
        elif timeout_seconds:
            raise DatabaseUnavailableError(
                f"the server has not stopped after {timeout_seconds:g} s; see {self.log_file}"
            )

    def _acquire_lock(self, timeout_seconds: float = 0) -> IO[bytes] | None:
        """Return the open, locked lock file, or None if it is still held after the timeout.

        PostgreSQL's PID file cannot detect a server on another node, but this lock can. Every
        server process inherits it, so it is held until the last one has exited.
        """
        deadline, file = time.monotonic() + timeout_seconds, (self.directory / "lock").open("ab")
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    file.close()
                    return None
                time.sleep(POLL_INTERVAL_SECONDS)
            except OSError as error:
                file.close()
                message = f"{self.directory} is on a file system with no locks: {error}"
                raise InputError(message) from error
            else:
                return file

    def _initialise_data(self) -> None:
        """Create the data directory, with botpot's database and roles, unless it exists."""
        if self._data_directory.exists():
            if not get_password_file(self.directory, ROLES[0]).exists():
                raise InputError(
                    f"{self._data_directory} was not created by botpot; choose another directory"
                )
            return
        # The data is staged and then renamed, so that an interruption leaves no partial database.
        staging = self.directory / ".data.partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700)
        if user_options := _get_user_options():
            os.chown(staging, user_options["user"], user_options["group"])
        # The superuser has no password, so it cannot be used to log in.
        initdb_flags = ("-U", "botpot_admin", "-E", "UTF8", "--locale=C", "-A", "reject")
        _run_program("initdb", "-D", staging, *initdb_flags)
        (staging / "pg_hba.conf").write_text(f"host botpot {','.join(ROLES)} all scram-sha-256\n")
        with (staging / "postgresql.conf").open("a") as config_file:
            config_file.write(files(__package__).joinpath("postgresql.conf").read_text())
        roles_sql = files(__package__).joinpath("roles.sql").read_text()
        for role in ROLES:
            password = secrets.token_hex(24)
            with write_atomically(get_password_file(self.directory, role), mode=0o600) as file:
                file.write(password.encode())
            roles_sql += f"ALTER ROLE {role} PASSWORD '{password}';\n"
        # A failed statement must not be logged, because it may contain a password.
        flags = ("-c", "exit_on_error=on", "-c", "log_min_error_statement=panic")
        for database, sql in (("postgres", "CREATE DATABASE botpot;"), ("botpot", roles_sql)):
            _run_program("postgres", "--single", "-j", "-D", staging, *flags, database, stdin=sql)
        staging.rename(self._data_directory)

    def _launch_process(
        self, lock: IO[bytes], host: str, port: int | None, job_id: str | None
    ) -> subprocess.Popen[bytes]:
        """Launch PostgreSQL with `lock` inherited, wait until it is ready, write the endpoint."""
        for stale_file in (self._pid_file, self.directory / ENDPOINT_FILE):
            stale_file.unlink(missing_ok=True)
        if port is None:
            with socket.create_server((host, 0)) as probe:
                port = probe.getsockname()[1]
        # An empty -k disables the Unix socket, whose path would be limited to 107 bytes.
        arguments = ["-D", str(self._data_directory), "-h", host, "-p", str(port), "-k", ""]
        version = (self._data_directory / "PG_VERSION").read_text().strip()
        if float(version) >= 14:
            # Reserve dynamic shared memory at start-up, because systemd may remove segments that
            # are allocated later when the user logs out.
            arguments += ["-c", "min_dynamic_shared_memory=32MB"]
        with self.log_file.open("ab") as log:
            process = subprocess.Popen(
                [find_program("postgres", version), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                pass_fds=[lock.fileno()],
                start_new_session=True,
                **_get_user_options(),
            )
        while not self._is_ready():
            if process.poll() is not None:
                log_tail = self.log_file.read_text(errors="replace").splitlines()[-4:]
                raise DatabaseUnavailableError("\n".join(["PostgreSQL did not start:", *log_tail]))
            time.sleep(POLL_INTERVAL_SECONDS)
        endpoint = Endpoint(host=host, port=port, machine=socket.gethostname(), job=job_id)
        with write_atomically(self.directory / ENDPOINT_FILE) as file:
            file.write(json.dumps(asdict(endpoint)).encode())
        return process

    def _is_ready(self) -> bool:
        try:
            return self._pid_file.read_text().split()[-1:] == ["ready"]
        except FileNotFoundError:
            return False


def _get_user_options() -> dict[str, Any]:
    """Return the `subprocess` options that switch from root to an unprivileged user, if needed.

    PostgreSQL does not run as root, which is often the user in a container.
    """
    if os.geteuid() != 0:
        return {}
    try:
        user = pwd.getpwnam("postgres")
    except KeyError:
        user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def find_program(name: str, version: str = "") -> str:
    """Return the path of the PostgreSQL program `name`.

    If `version` is given, the program must have that major version, because a data directory can
    only be opened by the major version that created it.

    Raises
    ------
    InputError
        If no such program is installed.
    """
    # Debian and Red Hat install the server programs outside the PATH.
    packaged = [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")]
    search_path = [Path(sys.prefix) / "bin", *os.get_exec_path(), *sorted(packaged, reverse=True)]
    for directory in map(str, search_path):
        program = shutil.which(name, path=directory)
        if program and (not version or f") {version}." in _read_version_output(program)):
            return program
    label, version_pin = (f"PostgreSQL {version}", f"={version}") if version else ("PostgreSQL", "")
    raise InputError(
        f'"{name}" of {label} is not installed; load its module, or get it without root with:'
        f" micromamba install -c conda-forge postgresql{version_pin}"
    )


def _read_version_output(program: str) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout


def _run_program(name: str, *arguments: object, stdin: str = "") -> None:
    command = [find_program(name), *map(str, arguments)]
    result = subprocess.run(
        command, input=stdin, capture_output=True, text=True, cwd="/", **_get_user_options()
    )
    if result.returncode:
        raise DatabaseUnavailableError(f"{name} failed: {result.stderr.strip()}")
