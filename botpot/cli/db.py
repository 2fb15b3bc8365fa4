"""The `botpot db` commands, which manage a private PostgreSQL server and run migrations."""

import json
import os
import shlex
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from botpot.cli.options import AsJson, Port, SiteProfile, make_flag, make_group, make_option
from botpot.exceptions import InputError
lazy from botpot.cli.cluster import find_shared_address
lazy from botpot.cli.display import print_message
lazy from botpot.db import migrations
lazy from botpot.db.address import (
    DB_URL_VARIABLE,
    get_default_server_directory,
    get_password_file,
    is_private,
)
lazy from botpot.db.connection import Database
lazy from botpot.db.server import PrivateServer
lazy from botpot.execution.resources import get_slurm_job_id
lazy from botpot.settings import validate_duration
lazy from botpot.slurm import database as slurm_database
lazy from botpot.slurm.profile import Profile, merge_profile
lazy from botpot.storage.experiment_directory import ExperimentDirectory

app = make_group("Manage a private PostgreSQL server and migrate databases.")

ServerDirectory = Annotated[
    Path | None,
    make_option(
        "Server directory. Default: BOTPOT_DB_URL if it is a path, or ~/.local/share/botpot/db.",
        "DIR",
        "--dir",
    ),
]


@app.command("start")
def start_server(
    server_directory: ServerDirectory = None,
    host: Annotated[
        str | None, make_option("Address to listen on. Default: this host's name.", "HOST")
    ] = None,
    port: Port = None,
    profile: SiteProfile = None,
    slurm: Annotated[
        bool, make_flag("Run the server as a SLURM job. Implied by --profile.", "--slurm")
    ] = False,
    time: Annotated[
        str | None,
        make_option("SLURM job's time limit. Default: the partition's maximum, up to 7d.", "T"),
    ] = None,
    foreground: Annotated[
        bool, make_flag("Block until the server stops, for batch scripts.", "--foreground")
    ] = False,
) -> None:
    """Start the server on this machine or as a SLURM job.

    The server needs no root privileges. The command prints the shell line that sets BOTPOT_DB_URL
    to it.
    """
    server = _select_server(server_directory)
    if foreground:
        raise typer.Exit(server.run_in_foreground(host=host, port=port, job_id=get_slurm_job_id()))
    if server.is_running():
        print_message("It was running already.")
    elif slurm or profile:
        flags = [f"--{name}={value}" for name, value in (("host", host), ("port", port)) if value]
        seconds = validate_duration(time, "time") if time else None
        site = Profile.parse(merge_profile({}, profile))
        slurm_database.start_server_job(server, site, flags, seconds, print_message)
    else:
        server.start(host=host, port=port)
    print_message(_describe_server(server))
    endpoint = slurm_database.read_live_endpoint(server)
    if endpoint and not host and socket.gethostbyname(endpoint.host).startswith("127."):
        hint = "For other nodes to reach it, give --host."
        print_message(f"Here {endpoint.host} means loopback. {hint}")
    print(f"export {DB_URL_VARIABLE}={shlex.quote(str(server.directory))}")


@app.command("stop")
def stop_server(server_directory: ServerDirectory = None) -> None:
    """Stop the server, or cancel its SLURM job.

    Its data is kept.
    """
    slurm_database.stop_server(server := _select_server(server_directory))
    print(_describe_server(server))


@app.command("status")
def print_status(server_directory: ServerDirectory = None, as_json: AsJson = False) -> None:
    """Show whether the server is running, and its address.

    The exit code is 1 if it is not running.
    """
    server = _select_server(server_directory)
    endpoint = slurm_database.read_live_endpoint(server)
    status = {"folder": str(server.directory), "running": endpoint is not None}
    status |= asdict(endpoint) if endpoint else {}
    print(json.dumps(status) if as_json else _describe_server(server))
    raise typer.Exit(0 if endpoint else 1)


@app.command("upgrade")
def upgrade_database(
    directory: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The experiment directory.")
    ] = None,
) -> None:
    """Create or migrate botpot's tables in a database.

    With DIR, it is that experiment's database. Otherwise it is the one that BOTPOT_DB_URL names, or
    else the default private server.
    """
    if directory:
        experiment_directory = ExperimentDirectory(directory)
        database = experiment_directory.get_database(experiment_directory.read_manifest())
    elif address := find_shared_address():
        database = Database(address)
    else:
        raise InputError("name an experiment's directory, set BOTPOT_DB_URL, or: botpot db start")
    with database:
        database.execute_write(migrations.upgrade_schema)
    print(f"{database.display_address} is up to date.")


def _select_server(directory: Path | None) -> PrivateServer:
    """Return the server in `directory`, or else that of BOTPOT_DB_URL, or else the default one."""
    address = os.environ.get(DB_URL_VARIABLE, "")
    if directory is None:
        directory = Path(address) if is_private(address) else get_default_server_directory()
    return PrivateServer(directory)


def _describe_server(server: PrivateServer) -> str:
    endpoint = slurm_database.read_live_endpoint(server)
    if endpoint is None:
        return f"No server is running in {server.directory}."
    address = f"{endpoint.host}:{endpoint.port}"
    suffix = f" as job {endpoint.job}" if endpoint.job else ""
    return (
        f"PostgreSQL is running at {address}{suffix}, from {server.directory}.\n"
        f"Read-only access: postgresql://botpot_reader@{address}/botpot,"
        f" with the password in {get_password_file(server.directory, 'botpot_reader')}"
    )
