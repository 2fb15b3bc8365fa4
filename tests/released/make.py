"""Archive a small experiment made by the installed botpot, for later versions to open.

    python tests/released/make.py VERSION [--postgresql]

The runs with seed 0 are finished. Those with seed 1 are interrupted by killing the worker.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from sqlalchemy import text

from botpot.analysis import load
from botpot.db.address import get_password_file, read_endpoint
from botpot.db.server import PrivateServer
from botpot.storage.experiment_directory import ExperimentDirectory

FIXTURE_DIRECTORY = Path(__file__).parent
METHODS = ["tpot-bo-race", "tpot-base"]
EXPERIMENT_TEMPLATE = f"""name = "released"
seeds = {{}}
population = 3
methods = {json.dumps(METHODS)}

[budget]
evaluations = 3

[validation]
folds = 2

[[datasets]]
path = "t.csv"
target = "price"
"""


def generate_dataset(row_count=60):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(row_count), "area": rng.uniform(1, 9, row_count).round(2)})
    frame["town"] = rng.choice(list("abc"), row_count)
    frame["day"] = pd.date_range("2024", periods=row_count)
    price = frame.area + 2 * (frame.town == "a") + rng.normal(size=row_count)
    return frame.assign(area=frame.area.mask(frame.id % 13 == 0), price=price.round(2))


def execute_sql(statement):
    directory = ExperimentDirectory("out")
    with directory.get_database(directory.read_manifest()) as database:
        return database.execute_write(lambda connection: connection.execute(text(statement)).all())


def run_searches():
    generate_dataset().to_csv("t.csv", index=False)
    command = [sys.executable, "-m", "botpot", "run", "experiment.toml", "--out=out", "--workers=1"]
    Path("experiment.toml").write_text(EXPERIMENT_TEMPLATE.format(1))
    subprocess.run(command, check=True)
    models = {method: load("out").model(method=method) for method in METHODS}
    predictions = {method: model.predict(pd.read_csv("t.csv")) for method, model in models.items()}
    pd.DataFrame(predictions).to_csv("predictions.csv", index=False)
    Path("experiment.toml").write_text(EXPERIMENT_TEMPLATE.format(2))
    with subprocess.Popen(command) as worker:
        while not execute_sql(
            "SELECT id FROM botpot_evaluations WHERE seed = 1 AND loss IS NOT NULL"
        ):
            time.sleep(0.002)
        worker.kill()
    remove_machine_details()


def remove_machine_details():
    execute_sql("UPDATE botpot_workers SET host = 'host', pid_space = 'host/1' RETURNING id")
    # Leases last at least `lease_seconds` after server start-up, so a small value speeds up tests.
    execute_sql("UPDATE botpot_workers SET lease_seconds = 1 RETURNING id")
    for name in ("out/logs", "out/botpot.db-machine"):
        shutil.rmtree(name) if Path(name).is_dir() else Path(name).unlink(missing_ok=True)
    manifest = json.loads((manifest_file := Path("out/experiment.json")).read_text())
    manifest |= {"import_root": None, "database": manifest["database"] and "/server"}
    manifest_file.write_text(json.dumps(manifest, indent=2))


def back_up_database(server):
    environment = {"PGHOST": "127.0.0.1", "PGPORT": str(read_endpoint(server.directory).port)}
    environment |= {"PGDATABASE": "botpot", "PGUSER": "botpot"}
    environment["PGPASSWORD"] = get_password_file(server.directory, "botpot").read_text()
    script = FIXTURE_DIRECTORY.parents[1] / "db/backup.sh"
    subprocess.run([script, "database.backup"], env=os.environ | environment, check=True)


def remove_ownership(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("--postgresql", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("BOTPOT_DB_URL", None)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as exit_stack:
        Path(directory).chmod(0o711)
        (working_directory := Path(directory, "work")).mkdir()
        os.chdir(working_directory)
        if arguments.postgresql:
            (server := PrivateServer(Path(directory, "db"))).start(host="127.0.0.1")
            exit_stack.callback(server.stop)
            os.environ["BOTPOT_DB_URL"] = str(server.directory)
        run_searches()
        if arguments.postgresql:
            back_up_database(server)
        stem = arguments.version + "-postgresql" * arguments.postgresql
        with tarfile.open(FIXTURE_DIRECTORY / f"{stem}.tar.xz", "x:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=remove_ownership)


if __name__ == "__main__":
    main()
