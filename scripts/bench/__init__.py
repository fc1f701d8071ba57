"""Benchmarks of curlrun and its peer libraries. `python -m scripts.bench --help` lists them."""

GENSIM_VARIABLE = "CURLRUN_BENCH_GENSIM_PYTHON"  # passes --gensim-python to the process of each benchmark
