"""SLURM profiles, the sbatch flags that they generate, and allocation limits."""

import os
import re

import pytest
from support import REPOSITORY_ROOT

from botpot.exceptions import InputError
from botpot.execution.resources import get_usable_cpu_count, get_usable_memory_bytes
from botpot.slurm import workers
from botpot.slurm.commands import isolate_environment
from botpot.slurm.profile import Profile, merge_profile
from botpot.storage.experiment_directory import ExperimentDirectory


def get_sbatch_flags(**settings):
    script = workers.build_batch_script(ExperimentDirectory("/out"), Profile.parse(settings), 3)
    return set(re.findall("#SBATCH --(.*)", script))


def test_script_has_at_most_one_memory_flag():
    profiles = [{}, {"mem": "8G"}, {"mem_per_cpu": "1G"}, {"mem_per_cpu": False}]
    profiles.append({"options": {"mem-per-gpu": "1G"}})
    memory_flags = [
        [flag for flag in get_sbatch_flags(**settings) if flag.startswith("mem")]
        for settings in profiles
    ]
    assert memory_flags == [
        ["mem-per-cpu=2000M"],
        ["mem=8G"],
        ["mem-per-cpu=1G"],
        [],
        ["mem-per-gpu=1G"],
    ]


def test_profile_settings_become_sbatch_flags():
    options = {"mail_type": "FAIL", "exclusive": True, "hold": False}
    flags = get_sbatch_flags(qos="long", constraint="a|b", time="1-02:00:00", options=options)
    assert {"qos=long", "constraint='a|b'", "time=1560", "mail-type=FAIL", "exclusive"} <= flags
    assert not any(flag.startswith(("hold", "wckey")) for flag in flags)


def test_profile_file_overrides_experiment_settings(tmp_path):
    (tmp_path / "site.toml").write_text('[slurm]\nmem_per_cpu = "1G"\noptions = { nice = 5 }')
    experiment_settings = {"mem": "8G", "cpus_per_task": 8, "options": {"comment": "x"}}
    assert merge_profile(experiment_settings, tmp_path / "site.toml") == {
        "cpus_per_task": 8,
        "mem_per_cpu": "1G",
        "options": {"comment": "x", "nice": 5},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partiton": "x"}, 'did you mean "partition"'),
        ({"account": "a\nrm -r data"}, "is not one line"),
        ({"options": {"comment": "a\nb"}}, "is not one line"),
        ({"options": {"x\ny": 1}}, "is not the long name"),
        ({"options": {"array": "1-9"}}, 'botpot sets "array" itself'),
        ({"options": {"mem-per-cpu": "1G"}}, "must be set with the profile key mem_per_cpu"),
        ({"options": {"parsable": True}}, "could not parse sbatch's output"),
        ({"options": {"clusters": "other"}}, "set SLURM_CLUSTERS"),
        ({"mem": "8G", "mem_per_cpu": "1G"}, "not both"),
        ({"time": 90}, 'write "90m" or "90s"'),
    ],
)
def test_invalid_profile_raises_descriptive_error(settings, message):
    with pytest.raises(InputError, match=message):
        Profile.parse(settings)


def test_log_path_with_slurm_filename_pattern_is_rejected():
    with pytest.raises(InputError, match="'%'"):
        workers.check_log_path(ExperimentDirectory("/out/100%jobs"))


@pytest.mark.parametrize(
    "profile_file", sorted(REPOSITORY_ROOT.glob("slurm/profiles/*")), ids=lambda path: path.name
)
def test_bundled_profile_is_valid(profile_file):
    assert "partition=compute" in get_sbatch_flags(**merge_profile({}, profile_file))


def test_usable_resources_are_limited_to_slurm_allocation(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 128)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    assert (get_usable_cpu_count(), get_usable_memory_bytes()) == (2, 200 * 2**20)


def test_time_limit_signal_is_usr2_regardless_of_submitit_setting(monkeypatch):
    monkeypatch.setattr("submitit.slurm.slurm.SlurmJobEnvironment.USR_SIG", "USR1")
    assert "signal=USR2@90" in get_sbatch_flags()


def test_isolated_environment_keeps_cluster_variables_and_drops_job_variables(monkeypatch):
    for name in ("SLURM_CLUSTERS", "SLURM_CONF_SERVER", "SLURM_NTASKS"):
        monkeypatch.setenv(name, "x")
    with isolate_environment():
        assert {"SLURM_CLUSTERS", "SLURM_CONF_SERVER"} <= os.environ.keys()
        assert "SLURM_NTASKS" not in os.environ
