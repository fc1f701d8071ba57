"""With a inject_fault injected into each fast path, a run must still produce the result of the fallback."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from synthetic_data import QUICK_OVERRIDES, run_module

import curlrun
from curlrun import CurlrunError
from curlrun.encoders import recurrent
from curlrun.training.cuda_graph import CudaGraphStep
from curlrun.training.trainer import Trainer

GRU_OVERRIDES = (
    "+experiment=imdb encoder.hidden=8 encoder.max_tokens=2 train.batch_size=12 train.precision=float32".split()
)
CONVNET_OVERRIDES = "+experiment=cifar100_cpu encoder.widths=[4,4] train.batch_size=12 eval.trained=false".split()


def load_weights(results):
    return load_file(Path(results["folder"], "encoder.safetensors"))


def assert_same_results(results, expected):
    torch.testing.assert_close(load_weights(results), load_weights(expected), rtol=0, atol=0)
    assert results["metrics"] == expected["metrics"]
    assert results["training"]["paths"] == expected["training"]["paths"]


def remove_triton(monkeypatch, fused):
    monkeypatch.delattr(recurrent, "fused")
    monkeypatch.delitem(sys.modules, fused.__name__)
    monkeypatch.setitem(sys.modules, "triton", None)
    return "triton"


def remove_c_compiler(monkeypatch, fused):
    def fail_launch(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(fused, "_launch_kernel", fail_launch)
    return "C compiler"


def corrupt_gradients(monkeypatch, fused):
    launch = fused._launch_kernel

    def launch_and_scale_gradients(kernel, arrays, *other_arguments):
        launch(kernel, arrays, *other_arguments)
        if kernel is fused.kernels.run_backward_pass:
            arrays[-2].mul_(1.1)

    monkeypatch.setattr(fused, "_launch_kernel", launch_and_scale_gradients)
    return "differ from torch's GRU"


def corrupt_outputs(monkeypatch, fused):
    monkeypatch.setattr(fused, "_launch_kernel", lambda _, arrays, *other_arguments: arrays[-1].fill_(torch.nan))
    return "differ from torch's GRU"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on a CPU only in Triton's interpreter")
@pytest.mark.parametrize("inject_fault", [remove_triton, remove_c_compiler, corrupt_gradients, corrupt_outputs])
def test_fused_recurrence_falls_back_on_failure(run, inject_fault, monkeypatch, capsys):
    fused = pytest.importorskip("curlrun.encoders.recurrent.fused")
    expected = run(*GRU_OVERRIDES)
    monkeypatch.setattr(recurrent.encoder, "_has_tensor_cores", lambda _: True)
    cause = inject_fault(monkeypatch, fused)
    assert_same_results(run(*GRU_OVERRIDES), expected)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "fused_rnn" in line]
    assert cause in line
    assert expected["training"]["paths"]["recurrence"] == "portable"
    with pytest.raises(CurlrunError, match=f"fused_rnn=true failed: .*{cause}"):
        run(*GRU_OVERRIDES, "train.fused_rnn=true")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on a CPU only in Triton's interpreter")
def test_fused_recurrence_is_verified_and_recorded(run, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("curlrun.pipeline.evaluate_encoder", lambda *_: ({"metrics": {}}, []))
    fused, expected = (
        run(*GRU_OVERRIDES, "train.optimizer=sgd", f"train.fused_rnn={setting}") for setting in (True, False)
    )
    assert fused["training"]["paths"] == {"recurrence": "fused", "compile": False, "cuda_graph": False}
    torch.testing.assert_close(load_weights(fused), load_weights(expected))


def test_compile_falls_back_without_a_compiler(run, monkeypatch, tmp_path):
    for name, value in {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}.items():
        monkeypatch.setenv(name, value)
    Path("force_compile.py").write_text(
        "from curlrun.cli.main import main\nfrom curlrun.training.trainer import Trainer\n"
        "Trainer._is_compilation_beneficial = lambda _: True\nmain()"
    )
    process = run_module(*QUICK_OVERRIDES, "hydra.run.dir=run", module="force_compile", new_interpreter=True)
    [line] = [line for line in process.stdout.splitlines() if "compile failed" in line]
    assert "compiler" in line
    assert "uncompiled" in line
    assert_same_results(curlrun.run("resume=run"), run())


def test_compile_is_recorded_and_its_verification_preserves_the_weights(run, monkeypatch):
    expected = run(*CONVNET_OVERRIDES)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    compiled = run(*CONVNET_OVERRIDES, "train.compile=true")
    assert compiled["training"]["paths"]["compile"]
    assert not expected["training"]["paths"]["compile"]
    torch.testing.assert_close(load_weights(compiled), load_weights(expected), rtol=0, atol=0)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    with pytest.raises(CurlrunError, match=r"compile=true failed: division by zero"):
        run(*CONVNET_OVERRIDES, "train.compile=true")


@pytest.fixture
def active_graphs(monkeypatch):
    """Mock torch.cuda's streams and graphs. The returned list contains the graph under capture."""
    graphs = []

    class Stream:
        def wait_stream(self, _):
            pass

    class Graph:
        def replay(self):
            self.action()

    @contextlib.contextmanager
    def capture_graph(graph, *_, **__):
        graphs.append(graph)
        try:
            yield
        finally:
            graphs.clear()

    fakes = {"Stream": Stream, "current_stream": Stream, "CUDAGraph": Graph, "graph": capture_graph}
    fakes |= {"graph_pool_handle": tuple, "stream": contextlib.nullcontext}
    fakes |= {"get_sync_debug_mode": int, "set_sync_debug_mode": str}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(CudaGraphStep, "_leave_capture", lambda _: None)
    return graphs


def test_cuda_graph_runs_one_step_per_call(active_graphs):
    def run_step(x):
        if active_graphs:
            active_graphs[0].action = lambda: processed_inputs.append(x.tolist())
        else:
            processed_inputs.append(x.tolist())

    graph_step = CudaGraphStep(run_step)
    inputs = [[value] * (1 + value % 2) for value in range(12)]
    processed_inputs = []
    for values in inputs:
        graph_step(torch.tensor(values))
    assert processed_inputs == inputs
    assert len(graph_step.graphs) == 2


def test_cuda_graph_falls_back_if_capture_fails(run, active_graphs, monkeypatch, capsys):
    def fail_during_capture(trainer, *batch):
        if not active_graphs:
            return backward(trainer, *batch)
        for weight in trainer.model.parameters():
            weight.grad = torch.full_like(weight, torch.nan)
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    expected = run(*CONVNET_OVERRIDES, "train.steps=8")
    backward = Trainer.backward
    monkeypatch.setattr(Trainer, "enable_fast_paths", lambda trainer, _: trainer._prepare_graph())
    monkeypatch.setattr(Trainer, "backward", fail_during_capture)
    assert_same_results(run(*CONVNET_OVERRIDES, "train.steps=8"), expected)
    assert capsys.readouterr().out.count("cuda_graph failed (CUDA error") == 1
    with pytest.raises(CurlrunError, match="cuda_graph=true failed"):
        run(*CONVNET_OVERRIDES, "train.steps=8", "train.cuda_graph=true")
