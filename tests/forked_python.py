"""Python processes that are forked from a server with the slow imports done, which saves each about 10 CPU seconds.

A forked process has its own arguments, environment, working directory, output, signal handlers and exit status. A test
of interpreter startup or shutdown, of import order, or of a variable that is read on import needs `subprocess`.
"""

import gc
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

PRELOADED_MODULES = [
    "curlrun.cli.main",
    "curlrun.cli.sweeps",
    "curlrun.cli.train",
    "matplotlib.figure",
    "sentence_transformers",
    "sklearn.datasets",
    "timm",
    "torch._dynamo",
    "wandb",
]
SERVER_ENVIRONMENT = dict(os.environ)  # without the changes of the test that happens to start the server
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


class ForkedPython:
    """`python ARGUMENTS`, with part of the interface of `subprocess.Popen`. It accepts `-m`, `-c` or a script."""

    def __init__(self, *arguments, env=None, cwd=None):
        self.args = [str(argument) for argument in arguments]
        self._output_directory = tempfile.TemporaryDirectory()
        self._output_paths = [Path(self._output_directory.name, name) for name in ("stdout", "stderr")]
        state = dict(env or os.environ), Path(cwd or ".").resolve(), self._output_paths
        with mock.patch.dict(os.environ, SERVER_ENVIRONMENT, clear=True):
            multiprocessing.forkserver.ensure_running()
        self._process = CONTEXT.Process(target=_execute_arguments, args=(self.args, *state))
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.join()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def kill(self):
        self._process.kill()

    def terminate(self):
        self._process.terminate()

    def communicate(self, timeout=None):
        """Wait for the process to exit, and return its standard output and standard error."""
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise subprocess.TimeoutExpired(self.args, timeout)
        return tuple(path.read_text() for path in self._output_paths)


def run_forked_python(*arguments, **options):
    """Run `ForkedPython` to its end, and return a `subprocess.CompletedProcess`."""
    with ForkedPython(*arguments, **options) as process:
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def _execute_arguments(arguments, environment, working_directory, output_paths):
    gc.freeze()  # a collection would write to every preloaded object, and so copy the server's pages
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    for descriptor, path in enumerate(output_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)
    sys.path.insert(0, str(working_directory))
    match arguments:
        case ["-m", module, *_]:
            sys.argv = arguments[1:]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *code_arguments]:
            sys.argv = ["-c", *code_arguments]
            exec(code, {"__name__": "__main__"})
        case [script_path, *_]:
            sys.argv = arguments
            runpy.run_path(script_path, run_name="__main__")
