import csv
import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import synthetic_data
from wandb_runs import list_table_rows, read_runs

import curlrun
from curlrun import CurlrunError
from curlrun.cli.config import compose_config
from curlrun.reporting.paper import list_caveats
from curlrun.reporting.report import write_report

MARKUP_NAMES = ["<script>alert(1)<script>", "50%_a&b", "=1+1", "_$x$ [猫] a|b \\input{x}"]


def render_markdown():
    write_report(Path("runs"))
    return Path("runs/report.md").read_text()


def test_report_averages_seeds_and_lists_excluded_runs(run):
    results = {
        (k, seed): run(f"objective.k={k}", f"seed={seed}", folder=f"runs/{k}-{seed}") for k in (1, 4) for seed in (0, 1)
    }
    with pytest.raises(CurlrunError):
        run("train.lr=1e12", "train.optimizer=sgd", "objective.temperature=null", folder="runs/diverged")
    invalid_files = {"truncated": '{"format": 1, "me', "empty": '{"format": 1}', "newer": '{"format": 99}'}
    for name, content in invalid_files.items():
        Path("runs", name).mkdir()
        Path("runs", name, "results.json").write_text(content)
    shutil.copytree("runs/1-0", "runs/duplicate")
    stale_plot = Path("runs/report-plots/09-of-an-earlier-report.pdf")
    stale_plot.parent.mkdir()
    stale_plot.touch()
    write_report(Path("runs"), "offline")

    markdown = Path("runs/report.md").read_text()
    [table] = [table for table in read_runs("runs/wandb")[0].tables if "Tr ±" in table["columns"]]
    logged_rows = {(row["Setting"], row["Metric"]): row for row in list_table_rows(table)}
    for k in (1, 4):
        values = [results[k, seed]["metrics"]["top-1"]["tr"] for seed in (0, 1)]
        mean = statistics.mean(values)
        std = statistics.stdev(values)
        assert f"| digits k={k} | top-1 | 2 | {mean:.1f} ± {std:.1f} |" in markdown
        row = logged_rows[f"digits k={k}", "top-1"]
        assert (row["Tr"], row["Tr ±"], row["Seeds"]) == pytest.approx((mean, std, 2))
    for name in ("diverged", "duplicate", *invalid_files):
        assert f"| {name} |" in markdown
    assert "loss became" in markdown
    assert list(Path("runs/report-plots").glob("*negatives*.pdf"))
    assert not stale_plot.exists()


def test_report_captions_describe_the_runs_and_csv_has_every_metric(run):
    overrides = "name==1+1", "eval.probes=2", "dataset.blocks=30"
    metrics = {
        (size, seed): run(*overrides, f"objective.block_size={size}", f"seed={seed}", folder=f"runs/{size}-{seed}")[
            "metrics"
        ]
        for size in (1, 3)
        for seed in (0, 1)
    }
    write_report(Path("runs"))
    latex = Path("runs/report.tex").read_text()
    captions = [line for line in latex.splitlines() if line.startswith(r"\caption")]
    assert len(captions) > 3
    for caption in captions:
        assert "encoder mlp" in caption
        assert "4 steps" in caption
    for phrase in ("against training time", "have 600, 1,200 places", "k=all is 95, 47"):
        assert phrase in latex

    with Path("runs/report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert not any(row["row"].startswith("=") for row in rows)
    values = {(row["row"], row["seed"], row["figure"]): float(row["value"]) for row in rows}
    for (size, seed), table in metrics.items():
        assert values[f"'=1+1 b={size}", str(seed), "metrics.avg-2.tr"] == table["avg-2"]["tr"]
    top_1 = {key: table["top-1"]["mu-5-unseen"] for key, table in metrics.items()}
    [gap] = [value for (_, _, name), value in values.items() if name == "A − B"]
    assert gap == pytest.approx((top_1[3, 0] + top_1[3, 1] - top_1[1, 0] - top_1[1, 1]) / 2)


def test_report_does_not_average_runs_on_different_data(run):
    overrides = "+experiment=table", "dataset.path=t.csv", "dataset.item=message", "dataset.group=ticket"
    for seed in (0, 1):
        synthetic_data.write_csv("t.csv", synthetic_data.generate_ticket_rows(30 + seed))
        run(*overrides, f"seed={seed}", folder=f"runs/{seed}")
    rows = [line for line in render_markdown().splitlines() if "| top-1 |" in line]
    assert len(rows) == 4
    for row in rows:
        assert "data=" in row
        assert "| top-1 | 1 |" in row


def test_report_shows_difference_from_paper_only_on_its_data(run):
    results = run("+experiment=cifar100_cpu", "eval.trained=false", folder="runs/a")
    markdown = render_markdown()
    assert "36.9 / 31.8 / 25.0" in markdown
    assert "stand-in" in markdown
    assert "Difference" not in markdown
    results["data"]["stand_in"] = False
    Path("runs/a/results.json").write_text(json.dumps(results))
    assert f"/ {results['metrics']['top-1']['mu'] - 31.8:+.1f} /" in render_markdown()


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """The directory of a report in which the class names, the data's name and the run's name contain markup."""
    root = tmp_path_factory.mktemp("markup")
    data_path = synthetic_data.write_image_groups(root / MARKUP_NAMES[0], names=MARKUP_NAMES)
    overrides = "+experiment=images", f"dataset.path={data_path}", f"name={' '.join(MARKUP_NAMES)}", "train.steps=3"
    for k in (1, 2):
        curlrun.run(*overrides, f"objective.k={k}", "eval.probes=1", "eval.draws=2", folder=root / f"runs/{k}")
    write_report(root / "runs")
    return root / "runs"


def test_report_escapes_markdown_and_latex(markup_report):
    markdown = (markup_report / "report.md").read_text()
    assert "<script>" not in markdown
    assert r"a\|b" in markdown
    assert r"50\%\_a\&b" in (markup_report / "report.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_report_latex_compiles(markup_report):
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "report.tex"]
    process = subprocess.run(command, cwd=markup_report, capture_output=True)
    assert process.returncode == 0, (markup_report / "report.log").read_text(errors="replace")[-2000:]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_pages_render_in_a_browser_without_scripts_or_requests(markup_report):
    from playwright.sync_api import sync_playwright

    headings_by_file = {
        "1/run.html": ["Baselines", "Map of", "Nearest neighbours", "guarantees", "on distinct groups"],
        "report.html": ["against negatives"],
    }
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        unexpected_events = []
        page.on("console", unexpected_events.append)
        page.on("request", lambda request: request.url.endswith(".html") or unexpected_events.append(request.url))
        for file_name, headings in headings_by_file.items():
            page.goto((markup_report / file_name).as_uri())
            text = page.inner_text("body")
            assert [phrase for phrase in MARKUP_NAMES + headings if phrase not in text] == []
            assert min(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")) > 0
            assert unexpected_events == []
            assert page.locator("script").count() == 0


@pytest.mark.parametrize(
    ("override", "has_caveat"),
    [("name=mine", False), ("objective=supervised", False), ("encoder=convnet", True), ("objective=hinge", True)],
)
def test_list_caveats_depends_on_components_not_on_name(override, has_caveat):
    config = compose_config("+experiment=cifar100", override).to_dict()
    results = {"config": config, "data": {"benchmark": "cifar100", "stand_in": False, "split": "test"}}
    assert bool(list_caveats(results)) == has_caveat
