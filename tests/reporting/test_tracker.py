import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
import wandb
from edited_runs import write_run
from helpers import call_main, read_results, run_python
from wandb_runs import list_table_rows, read_runs
from wandb_server import run_server

from curlrun.reporting import run_report

LOGIN_CODE = "import sys, wandb; wandb.login(key='k' * 40, host=(sys.argv[1:] or [None])[0], verify=False)"
RUN_CODE = """
import runpy
from curlrun.reporting import tracker
tracker.FINISH_TIMEOUT_SECONDS = {}
runpy.run_module("curlrun", run_name="__main__")
"""


def raise_error(*args, **kwargs):
    raise ZeroDivisionError("injected failure")


def test_offline_run_logs_config_and_curves_but_no_items(run, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    synthetic_data.write_csv("t.csv", synthetic_data.generate_ticket_rows())
    columns = "dataset.item=message", "dataset.group=ticket", "dataset.label=topic"
    results = run("+experiment=table", "dataset.path=t.csv", *columns, "eval.theory=true")
    [logged] = read_runs(results["folder"])
    assert logged.exit_code == 0
    assert logged.config["objective"] == results["config"]["objective"]
    losses = [row["training/loss"] for row in logged.history if "training/loss" in row]
    assert losses == [point["loss"] for point in results["curves"]["training"]]
    assert logged.summary["theory/bound"] == results["theory"]["bound"]
    assert b"again" not in logged.all_bytes
    assert b"topic 0" not in logged.all_bytes
    assert "again" not in Path(results["folder"], "results.json").read_text().replace("judged_again", "")
    assert "wandb sync" in capsys.readouterr().out


def test_offline_run_logs_each_table_under_its_key(run):
    x, group_ids = synthetic_data.generate_blobs([20] * 40, 6, 1.5)
    np.savez("v.npz", x=x, group=group_ids)
    results = run("+experiment=vectors", "dataset.path=v.npz", "wandb.mode=offline")
    assert results["metrics"]["top-1"]["mu-5"] != results["unseen_classes"]["top-1"]["mu-5"]
    [logged] = read_runs(results["folder"])
    tables = dict(zip(logged.table_keys, logged.tables, strict=True))
    for table_key, results_key in [("table", "metrics"), ("unseen_classes_table", "unseen_classes")]:
        actual = {row["metric"]: row["mu-5"] for row in list_table_rows(tables[table_key])}
        assert actual == {task: row["mu-5"] for task, row in results[results_key].items()}


def test_sweep_logs_tr_and_mean_classifiers_for_each_job_and_in_its_report():
    call_main("-m", *synthetic_data.QUICK_OVERRIDES, "objective.k=1,4", "wandb.mode=offline", "hydra.sweep.dir=sweep")
    call_main("report", "sweep")
    report_tables = [table for table in read_runs("sweep/wandb")[0].tables if "Tr" in table["columns"]]
    report_rows = {(row["Setting"], row["Metric"]): row for row in list_table_rows(report_tables[0])}
    jobs = read_results("sweep")
    assert len(jobs) == 2
    for path, results in jobs.items():
        expected = [results["metrics"]["top-1"][column] for column in ("tr", "mu", "mu-5")]
        [logged] = read_runs(path.parent)
        job_row = list_table_rows(logged.tables[0])[-1]
        assert [job_row[column] for column in ("tr", "mu", "mu-5")] == expected
        report_row = report_rows[f"digits k={results['config']['objective']['k']}", "top-1"]
        assert [report_row[column] for column in ("Tr", "μ", "μ-5")] == expected


def test_report_distinguishes_swept_paths_without_their_directories():
    for accuracy in (60, 70):
        write_run(accuracy, {"config.encoder.model": f"/private/{accuracy}/bert", "config.wandb.mode": "offline"})
    call_main("report", "runs")
    [logged] = read_runs("runs/wandb")
    assert b"private" not in logged.all_bytes
    accuracy_table = next(table for table in logged.tables if "μ-5" in table["columns"])
    labels = {row["Setting"] for row in list_table_rows(accuracy_table)}
    assert [label.partition("@")[0] for label in labels] == ["digits encoder.model=bert"] * 2


def test_resumed_run_keeps_its_id_and_directory_in_another_working_directory(run, monkeypatch):
    run("wandb.mode=offline")  # starts W&B's service process in this working directory
    Path("other").mkdir()
    monkeypatch.chdir("other")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_report, "write_html", raise_error)
        run("wandb.mode=offline", folder="run")
    assert synthetic_data.run_module("resume=run").returncode == 0
    runs = read_runs("run")
    assert len({logged.id for logged in runs}) == 1
    assert sorted(logged.exit_code for logged in runs) == [0, 1]


@pytest.mark.parametrize("target", [(wandb, "init"), (wandb.Run, "log")])
def test_wandb_failure_is_reported_once_and_results_are_saved(run, monkeypatch, capsys, target):
    monkeypatch.setattr(*target, raise_error)
    assert Path(run("wandb.mode=offline")["folder"], "results.json").exists()
    assert capsys.readouterr().out.count("injected failure") == 1


@pytest.fixture
def logged_out_environment(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(Path("netrc").resolve()))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(Path.cwd()))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def test_list_modes_detects_login(logged_out_environment, monkeypatch):
    code = "from curlrun.reporting.tracker import _list_modes; print(_list_modes('auto'), _list_modes('offline'))"
    with run_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        assert run_python("-c", code) == "['offline'] ['offline']\n"
        run_python("-c", LOGIN_CODE)
        assert run_python("-c", code) == "['online', 'offline'] ['offline']\n"


def test_online_run_uploads_table_but_no_host_information(logged_out_environment, monkeypatch):
    data_path = synthetic_data.write_articles(Path("private/articles")).resolve()
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    with run_server() as server:
        run_python("-c", LOGIN_CODE, server.url)
        assert server.url in Path("settings").read_text()  # so the run uses this server
        overrides = (
            *synthetic_data.QUICK_OVERRIDES,
            "+experiment=texts",
            f"dataset.path={data_path}",
            "hydra.run.dir=run",
        )
        output = run_python("-c", RUN_CODE.format(60), *overrides)
    results = json.loads(Path("run/results.json").read_text())
    tables = [json.loads(body) for path, body in server.received if path.startswith("/files/media/table/table")]
    assert list_table_rows(tables[0])[-1]["mu-5"] == results["metrics"]["top-1"]["mu-5"]
    assert "/team/mine/runs/" in output
    uploaded = b"".join(body for _, body in server.received).decode(errors="replace")
    secrets = [str(Path.cwd()), "private", sys.executable, "hydra.run.dir", f'"{socket.gethostname()}"', "Topic_"]
    assert [secret for secret in secrets if secret in uploaded] == []


def test_finish_times_out_during_outage(logged_out_environment, monkeypatch):
    with run_server(outage_trigger=b"createRunFiles") as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        run_python("-c", LOGIN_CODE)
        output = run_python("-c", RUN_CODE.format(2), *synthetic_data.QUICK_OVERRIDES, "hydra.run.dir=run")
    assert "did not answer for 2 seconds. To upload: wandb sync" in output
    assert Path("run/run.html").exists()
