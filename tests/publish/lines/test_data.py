"""The lines about loaders, profiling and compiling."""

import textwrap
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from autograder.probes.compiles import counting_compiles
from autograder.probes.profiles import contained_profiling, profiler_running
from autograder.probes.workers import as_workers
from tests.publish.lines.scene import close, error, gives


@pytest.fixture(autouse=True)
def no_profiler_left():
    with contained_profiling():
        yield


@gives(["a", "b"], ["b"])
def test_eager_dataset(s):
    decoded = []
    s.run(decode=decoded.append).Photos("ab")[1]
    return decoded


@gives([torch.float32], [torch.uint8])
def test_heavy_items(s):
    sent = []

    class Pixels(torch.Tensor):
        def to(self, device):
            sent.append(self.dtype)
            return self

    s.run(pixels=torch.ones(3, dtype=torch.uint8).as_subclass(Pixels), device="cpu")
    return sent


@gives([64, 1], [64])
def test_short_batch_kept(s):
    return list(map(len, s.run(train_set=range(65)).train_loader))


@gives()
def test_workers_misconfigured(s):
    with warnings.catch_warnings(action="ignore"):  # there may be fewer cores than workers
        return s.run(train_set=range(64)).loader.persistent_workers


@gives(True, False)
def test_generator_copied(s):
    dataset = SimpleNamespace(rows=[0], generator=torch.Generator())
    return torch.equal(*as_workers(dataset, 2, lambda own, _: vars(s.run())["__getitem__"](own, 0)))


@gives(["abc", "abc"], ["ac", "b"])
def test_stream_duplicated(s):
    read = vars(s.run(records=list))["__iter__"]
    return as_workers(SimpleNamespace(shards="abc"), 2, lambda own, _: "".join(read(own)))


@gives(["a", "b"], ["ac", "b"])
def test_stream_missplit(s):
    return as_workers("abc", 2, lambda own, _: s.run(shards=own, worker=s.get_worker_info()).mine)


@gives(["a", "b", "c"], ["b"])
def test_reading_not_shared(s):
    s.code = "def stream():\n" + textwrap.indent(s.code, "    ")
    read = []
    s.run(shards="abc", worker=SimpleNamespace(id=1, num_workers=2), records=lambda at: read.append(at) or at)
    assert list(s.stream()) == ["b"]
    return read


@gives(0, 1)
def test_trace_not_written(s):
    traces = []
    s.run(plan=torch.profiler.schedule(wait=1, warmup=1, active=1), save_trace=traces.append, train_on=id)
    return len(traces)


@gives(3, 1)
def test_wrong_profiler_window(s):
    return list(map(s.run().plan, range(24))).count(torch.profiler.ProfilerAction.RECORD_AND_SAVE)


@gives([False, False], [True, True])
def test_data_wait_unprofiled(s):
    profiled = []
    s.run(loader=(profiled.append(profiler_running()) for _ in range(2)), train_on=id)
    return profiled


@gives()
def test_self_and_total_confused(s):
    with torch.profiler.profile() as profiler, torch.profiler.record_function("all"):
        s.model(s.inputs)
    [whole] = (event.cpu_time_total for event in profiler.events() if event.name == "all")
    return s.run(profiler=profiler).microseconds == pytest.approx(whole)


@gives(3, 1)
def test_dataset_read_again(s):
    reads = []
    s.run(dataset=None, mean_of=lambda dataset: reads.append(dataset) or 0, train_on=lambda *batch: None)
    return len(reads)


@gives(10, 1)
def test_operator_per_sample(s):
    with torch.profiler.profile() as profiler:
        s.run(batch=s.inputs)
    assert close(s.scaled, s.F.normalize(s.inputs))
    return sum(event.name == "aten::linalg_vector_norm" for event in profiler.events())


@gives([1, 1, 1, 0], [4, 3, 3, 0])
def test_repeated_indices_lost(s):
    return s.run(counts=torch.zeros(4), labels=s.targets).counts.tolist()


@gives(3, 1)
def test_sync_every_step(s):
    with torch.profiler.profile() as profiler:
        s.run(running=0, train_on=lambda batch: batch[0].sum())
    return sum(event.name == "aten::item" for event in profiler.events())


@gives(3, 1)
def test_recompiles(s):
    graphs = []
    s.code = s.code.replace("dynamic=False", "dynamic=False, backend=backend")
    s.run(
        model=lambda tokens: tokens + 1,
        loader=[torch.ones(2, length) for length in (20, 30, 40)],
        backend=lambda graph, _: graphs.append(graph) or graph,
        pad_id=0,
    )
    torch.compiler.reset()
    return len(graphs)


@gives(error("(?i)data.dependent|Tensor.item"), [1, 0.5])
def test_graph_break(s):
    with counting_compiles(s.run().limit) as compiled:
        return [compiled(torch.tensor([size])).item() for size in (3.0, 0.5)]


@gives(error("^$"))
def test_rounding_rejected(s):
    s.run(model=nn.Identity(), compiled=lambda inputs: inputs * (1 + 1e-6))
    with pytest.raises(AssertionError):
        s.run(compiled=lambda inputs: inputs * 1.01)
    return True
