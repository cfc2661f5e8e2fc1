import subprocess
from pathlib import Path

import pytest

import sweep
from tests.cluster.nodes import ADDRESS, RAY, Nodes
from tests.cluster.soak import ROWS_A_REPEAT, slow_job, soak
from tests.product.jobs import SWEEP, assert_same_rows, results_of, wait_until, write_job

pytestmark = pytest.mark.usefixtures("namespaces")


def test_a_node_dies_and_another_joins_under_a_submitted_job(tmp_path, out):
    job = slow_job(tmp_path) | {"repeats": 4}
    path = write_job(job, tmp_path / "input/study.toml")
    (tmp_path / "slow").touch()
    with Nodes(tmp_path / "input", dashboard=True, environment={"SLOW_WHILE_EXISTS": str(tmp_path / "slow")}) as nodes:
        first, _ = nodes.add(), nodes.add()
        assert not any(Path(f"/proc/{nodes.processes(first)[0].pid}/root{tmp_path}/input").iterdir())

        submit = [RAY, "job", "submit", "--address", "http://127.0.0.1:8265", "--working-dir", tmp_path / "input"]
        assert "deleted when the job ends" in nodes.run([*submit, "--", *SWEEP, "run", "study.toml"], status=1)
        submit += ["--submission-id", "study", "--", *SWEEP, "run", "study.toml", "--out", out]
        with subprocess.Popen(nodes.on(submit), env=nodes.environment, stdout=subprocess.DEVNULL) as client:
            try:
                wait_until(lambda: len(nodes.actors()) == 2)
            finally:
                client.kill()
        nodes.kill(first)
        joined = nodes.add()
        wait_until(lambda: nodes.actors(joined))
        (tmp_path / "slow").unlink()
        logs = nodes.run([RAY, "job", "logs", "--address", "http://127.0.0.1:8265", "--follow", "study"])
        cells = job["repeats"] * ROWS_A_REPEAT
        assert "a worker was lost" in logs and f"{cells:,} of {cells:,} cells done" in logs

        asking = ["run", path, "--out", tmp_path / "other", "--address", ADDRESS, "--device", "gpu", "--patience", 2]
        assert "needs 1 GPU, and the cluster has 0" in nodes.run([*SWEEP, *asking], status=2)
    assert_same_rows(sweep.open(out).all_results.collect(), results_of(job, tmp_path / "local"))


def test_a_short_soak():
    assert set(soak(5, 0, on_s3=False)["kills"]) == {"actor", "node", "driver", "write"}
