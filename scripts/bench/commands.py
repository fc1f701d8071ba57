"""Commands, from process start to exit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import curlrun
from scripts.bench.harness import SENTENCES_PER_ARTICLE, Row, Timing, load_wiki3029, run_experiment, time_call

JOB_COUNT = 12
EMBED_AND_PRINT_STATUS = """
import runpy
runpy.run_module("curlrun.embed", run_name="__main__")
print(open("/proc/self/status").read())
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def time_module(module, *arguments):
    return time_call(lambda: run_python("-m", module, *arguments))[0]


def measure_command(*arguments):
    return Timing(time_module("curlrun", *arguments))


def measure_python_api():
    return Timing(time_call(lambda: curlrun.run("wandb.mode=offline"))[0])


def measure_sweep_overhead():
    """Return the mean interval between the ends of consecutive jobs, minus the seconds that the jobs report."""
    seeds = ",".join(map(str, range(JOB_COUNT)))
    run_python("-m", "curlrun", "-m", "wandb.mode=offline", "train.steps=100", f"seed={seeds}")
    paths = sorted(Path().rglob("results.json"), key=lambda path: path.stat().st_mtime)
    elapsed_seconds = paths[-1].stat().st_mtime - paths[0].stat().st_mtime
    job_seconds = sum(sum(json.loads(path.read_text())["seconds"].values()) for path in paths[1:])
    report_seconds = time_module("curlrun.report", "outputs")
    return Timing((elapsed_seconds - job_seconds) / (JOB_COUNT - 1), f"their report: {report_seconds:.1f} s")


def measure_embed_command(line_count):
    texts = load_wiki3029().items.texts
    Path("articles").mkdir()
    for index in range(100):
        sentences = texts.slice(SENTENCES_PER_ARTICLE * index, SENTENCES_PER_ARTICLE)
        Path(f"articles/{index}.txt").write_text("\n".join(sentences))
    results = run_experiment(
        "+experiment=texts", "dataset.path=articles", "train.steps=0", "eval.trained=false", "eval.draws=2"
    )
    with Path("lines.txt").open("w") as file:
        file.writelines(texts[index % len(texts)] + "\n" for index in range(line_count))
    seconds, output = time_call(
        lambda: run_python("-c", EMBED_AND_PRINT_STATUS, results["folder"], "lines.txt", "out.npy")
    )
    peak_kb = int(output.split("VmHWM:")[1].split()[0])
    return Timing(seconds, f"the command alone {peak_kb / 1e6:.2f} GB")


def time_startup(experiment):
    """Return the seconds until a run of two steps has saved its encoder and starts the evaluation."""
    overrides = f"+experiment={experiment}", "train.steps=2", "wandb.mode=offline", "eval.probes=0"
    command = [sys.executable, "-m", "curlrun", *overrides]
    environment = os.environ | {"CURLRUN_CACHE": "cache"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        seconds, _ = time_call(lambda: next(line for line in process.stdout if line.startswith("Evaluating")))
        process.kill()
    return seconds


def measure_startup(experiment):
    cold_cache_seconds = time_startup(experiment)
    warm_cache_seconds = time_startup(experiment)
    return Timing(cold_cache_seconds, f"then {warm_cache_seconds:.1f} s")


def measure_time_outside_training(experiment):
    """The probes run between training steps, but count as time outside training."""
    overrides = f"+experiment={experiment}", "train.steps=10", "wandb.mode=disabled"
    total_seconds, results = time_call(lambda: curlrun.run(*overrides))
    seconds = results["seconds"]
    return Timing(total_seconds - seconds["training"] + seconds["probes"])


CPU_TEXT_EXPERIMENTS = ("wiki3029_cpu", "imdb_cpu")
ROWS = [
    Row("`--help`", measure_command, arguments=("--help",)),
    *(
        Row(f"`{name}`: start to evaluation, with two steps and no probes", measure_startup, arguments=(name,))
        for name in CPU_TEXT_EXPERIMENTS
    ),
    *(
        Row(f"`{name}`: outside training", measure_time_outside_training, arguments=(name,))
        for name in CPU_TEXT_EXPERIMENTS
    ),
    Row("digits, command line", measure_command, arguments=("wandb.mode=offline",)),
    Row("digits, `curlrun.run`", measure_python_api),
    Row(f"Overhead of each job in a sweep of {JOB_COUNT}", measure_sweep_overhead),
    *(
        Row(f"`curlrun.embed`: {count:,} sentences", measure_embed_command, arguments=(count,))
        for count in (100_000, 1_000_000)
    ),
]
