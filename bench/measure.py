"""Time, launches and memory of one call.

No CUDA profiler is used. Some versions of it drop records, which flatters short calls, and once it
has attached, every launch of the process is slower.
"""

import ctypes
import gc
import time
from itertools import accumulate
from statistics import median, quantiles

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

# A graph holds many calls, so that the cost of starting it is a small part of its time.
_GRAPH_S, _MOST_CALLS_IN_A_GRAPH, _REPLAYS = 5e-3, 50, 5
_LONGEST_REPLAYED_S = 1
# While another process has work on a GPU, ours waits for its time slice, a millisecond or more.
_QUIET_ROUND_TRIP_S, _QUIET_FOR_S, _LONGEST_WAIT_S = 5e-4, 0.02, 3


def clock():
    """The time at which all work queued so far is done."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(call, repeats=1):
    start = clock()
    for _ in range(repeats):
        call()
    return (clock() - start) / repeats


def times(trial, seconds):
    """The wall time, from about `seconds` of repeats, and on a GPU the kernel time."""
    figures = {"disturbed": True} if ON_GPU and not falls_quiet() else {}
    figures |= wall_figures(trial.run, seconds)
    if ON_GPU and trial.replayable:
        try:
            figures |= kernel_figures(trial.run, figures["wall_s"])
        except Exception as error:  # the wall time stands, unless the device has faulted
            figures["not_replayed"] = describe(error)
    return figures


def falls_quiet():
    """Wait for the kernels that the paused workers had queued. False if the device stays busy."""
    probe = torch.zeros(1, device=DEVICE)
    start = quiet_since = time.perf_counter()
    while (now := time.perf_counter()) - quiet_since < _QUIET_FOR_S:
        if now - start > _LONGEST_WAIT_S:
            return False
        if seconds_of(probe.zero_) > _QUIET_ROUND_TRIP_S:
            quiet_since = time.perf_counter()
    return True


def wall_figures(run, seconds):
    once = seconds_of(run)
    if once >= seconds:
        rounds = [once, seconds_of(run), seconds_of(run)]
    else:
        once = seconds_of(run)  # a short call's first run after a pause says little about the rest
        calls = _between(1, seconds / 10 / once, 200)
        rounds = [seconds_of(run, calls) for _ in range(_between(3, seconds / (calls * once), 10))]
    lower, middle, upper = quantiles(rounds, method="inclusive")
    return {"wall_s": middle, "wall_spread_s": upper - lower}


def _between(least, value, most):
    return max(least, min(int(value), most))


def kernel_figures(run, wall_s):
    """What a call takes the GPU with no host in its way: a graph's replay, between two events."""
    if wall_s > _LONGEST_REPLAYED_S:
        raise RuntimeError("a call is too long to be worth capturing")
    calls = _between(1, _GRAPH_S / wall_s, _MOST_CALLS_IN_A_GRAPH)
    graph = _captured(run, calls)
    nodes = _node_count(graph)
    if nodes == 0:
        raise RuntimeError("it launched nothing on the current stream")
    graph.replay()  # the first also builds and uploads it
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    # Nothing synchronises in between, so each replay is queued while the one before still runs.
    graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    clock()
    milliseconds = median(events[i].elapsed_time(events[i + 1]) for i in range(_REPLAYS))
    return {"kernel_s": milliseconds / 1e3 / calls, "launches": round(nodes / calls)}


def _captured(run, calls):
    stream = torch.cuda.Stream()
    clock()
    # One call makes the stream's workspaces. It also raises if `run` waits for the device, which a
    # capture would not survive.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            run()
    return graph


def _node_count(graph):
    """Its kernels, copies and fills. PyTorch has no call for this, so it asks the driver."""
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes returned {status}")
    return count.value


def peak_bytes(run):
    """The most that tensors take during a call, above what they took before it."""
    if ON_GPU:
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    # The raw events, since the profiler's own parsing takes seconds for the originals' traces.
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate((change.nbytes() for change in changes), initial=0))


def copy_bytes_per_s():
    """Bytes read plus bytes written by a copy that no cache holds."""
    source = torch.ones(2**30 if ON_GPU else 2**27, dtype=torch.uint8, device=DEVICE)
    target, repeats = torch.zeros_like(source), 20 if ON_GPU else 1
    fastest = min(seconds_of(lambda: target.copy_(source), repeats) for _ in range(5))
    return 2 * source.nbytes / fastest


def release_memory():
    """Hand what this process no longer needs back to the workers that share its device."""
    clock()
    gc.collect()
    torch.cuda.empty_cache()  # does nothing without a GPU


def recover():
    """Clean up after a job, and say whether this process can take another.

    After a kernel's fault every CUDA call raises. A failed capture can leave its stream current,
    and the random generator unusable.
    """
    try:
        torch.rand(1, device=DEVICE).item()
        release_memory()
    except RuntimeError:
        return False
    return not ON_GPU or torch.cuda.current_stream() == torch.cuda.default_stream()


def describe(error):
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"
