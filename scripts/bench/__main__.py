import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scripts.bench import GENSIM_VARIABLE

BENCHMARK_NAMES = [
    "accuracy",
    "images",
    "recurrent",
    "objectives",
    "words",
    "pretrained",
    "few_shot",
    "deployment",
    "classifier",
    "losses",
    "evaluation",
    "reading",
    "commands",
    "parity",
    "scale",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.bench", description="Print a Markdown table of timings.")
    parser.add_argument(
        "names", nargs="*", choices=BENCHMARK_NAMES, metavar="NAME", help="any of %(choices)s (default: all)"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose title contains TEXT")
    parser.add_argument(
        "--gensim-python", metavar="PATH", help="an interpreter that has gensim, which needs Python 3.13 or older"
    )
    return parser.parse_args()


def measure_in_subprocess(benchmark, arguments=()):
    """Return the `Timing` and the peak memory in GB of `benchmark(*arguments)`."""
    from scripts.bench.harness import run_benchmark

    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(run_benchmark, benchmark, arguments).result()


def format_cell(timing, memory_gb) -> str:
    cell = f"{timing.seconds:.3g} s, {memory_gb:.1f} GB"
    return f"{cell}, {timing.note}" if timing.note else cell


def print_row(row, peak_flops_per_second: float) -> None:
    """Measure `row`, and print one table line for each peer."""
    if row.needs_gensim and GENSIM_VARIABLE not in os.environ:
        print(f"Skipped {row.title!r}: it needs --gensim-python.", file=sys.stderr)
        return
    timing, memory_gb = measure_in_subprocess(row.benchmark, row.arguments)
    utilisation = f"{timing.flops / timing.seconds / peak_flops_per_second:.0%}" if timing.flops else ""
    prefix = f"| {row.title} | {format_cell(timing, memory_gb)} | {utilisation} |"
    if not row.peers:
        print(f"{prefix} | | |", flush=True)
    for name, peer in row.peers.items():
        peer_timing, peer_memory_gb = measure_in_subprocess(peer, row.arguments)
        ratio = peer_timing.seconds / timing.seconds
        print(f"{prefix} {name} | {format_cell(peer_timing, peer_memory_gb)} | {ratio:.1f}× |", flush=True)
        prefix = "| | | |"


def main() -> None:
    arguments = parse_arguments()
    # The command line sets this before it imports torch. Here it also applies to the peers.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if arguments.gensim_python:
        os.environ[GENSIM_VARIABLE] = str(Path(arguments.gensim_python).absolute())
    from curlrun.devices import describe_device
    from scripts.bench.harness import get_device, measure_matmul

    with tempfile.TemporaryDirectory() as shared_directory:
        os.environ["CURLRUN_BENCH_SCRATCH"] = shared_directory
        multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
        matmul, _ = measure_in_subprocess(measure_matmul)
        peak_flops_per_second = matmul.flops / matmul.seconds
        print(f"{describe_device(get_device())}. Matrix product limit: {peak_flops_per_second / 1e9:,.0f} GFLOP/s.\n")
        print("| Work | curlrun | Fraction of limit | Peer | Peer's result | Ratio |")
        print("| --- | --- | ---: | --- | --- | ---: |")
        for name in arguments.names or BENCHMARK_NAMES:
            for row in importlib.import_module(f"scripts.bench.{name}").ROWS:
                if arguments.only in row.title:
                    print_row(row, peak_flops_per_second)


if __name__ == "__main__":
    main()
