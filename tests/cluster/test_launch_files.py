import json
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import ray.autoscaler
import yaml

import sweep
from tests.cluster.nodes import Nodes
from tests.product.jobs import write_job

LAUNCH = Path(__file__).parents[2] / "jobs/launch"


def test_the_cluster_launchers_file_fits_rays_schema():
    schema = json.loads(Path(ray.autoscaler.__file__).with_name("ray-schema.json").read_text())
    config = yaml.safe_load((LAUNCH / "ray-cluster.yaml").read_text())
    assert not list(jsonschema.Draft7Validator(schema).iter_errors(config))
    assert all(node["node_config"].get("ImageId") for node in config["available_node_types"].values())


def test_the_kuberay_jobs_command_is_one_that_sweep_takes():
    command = shlex.split(yaml.safe_load((LAUNCH / "kuberay.yaml").read_text())["spec"]["entrypoint"])
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert done.returncode == 2 and "/data/imagenet does not exist" in done.stderr


@pytest.mark.usefixtures("namespaces")
def test_the_slurm_script_runs_a_job_with_a_stand_in_for_srun(job, out, tmp_path):
    with Nodes(tmp_path, starts_ray=False) as nodes:
        other = nodes.add()
        (srun := tmp_path / "srun").write_text(
            f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n'
            f'while [ "$1" != ray ]; do shift; done\nexec ip netns exec {other} "$@"\n'
        )
        srun.chmod(0o755)
        nodes.environment |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "1", "SLURMD_NODENAME": "head"}
        search_path = f"{tmp_path}:{Path(sys.executable).parent}:{nodes.environment['PATH']}"
        nodes.environment |= {"HEAD_IP": "10.77.0.1", "PATH": search_path}
        nodes.run(["bash", LAUNCH / "slurm.sbatch", write_job(job, tmp_path / "job.toml"), "--out", out])
        assert "raylet" in [process.name() for process in nodes.processes(other)]
    assert "--cpus-per-task 1 " in (tmp_path / "asked").read_text()
    assert len(sweep.open(out).results.collect()) == 6
