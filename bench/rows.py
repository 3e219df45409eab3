"""The table of what is measured: workloads, sizes and targets, for each selection and device."""

from dataclasses import dataclass, field, replace

FORWARD, BOTH, STEP = "forward", "forward + backward", "training step"
MAIN, HOST, UNTUNED, CURVES = "Main shapes", "Host time", "Untuned shapes", "Curves"
US, MS, GB = 1e-6, 1e-3, 1e9
CAPTURED, COMPILED = "slotfuse captured", "slotfuse compiled and captured"
COMPILED_OP, WITHOUT_ONEDNN = "slotfuse under torch.compile", "slotfuse without oneDNN"
PRODUCTS = "slotfuse's matrix products by torch.mm"
FALLBACK = "slotfuse's fallback"
COMPILER, COMPILED_FALLBACK = "torch.compile", "torch.compile of our fallback"


@dataclass(frozen=True)
class Target:
    """`metric` is `value` times better than `versus`, or without one is `value` or better.

    `versus` is the best contender whose name starts with it. Where the originals are absent,
    "plain" stands in for "original". A `value` below 1 bounds how much worse `metric` may be.
    """

    metric: str
    value: float
    versus: str | None = None
    contender: str = "slotfuse"


@dataclass(frozen=True, eq=False)
class Row:
    section: str
    workload: str
    sizes: dict
    passes: str
    targets: tuple = ()
    axis: str | None = None  # the size that varies along a curve
    headline: bool = False
    without: tuple = ()  # how the names of contenders that are left out start


def row(section, workload, sizes, passes, *targets, **options):
    """`sizes` is written as ``"B=2 dtype=float16"``."""
    pairs = (pair.split("=") for pair in sizes.split())
    sizes = {name: int(value) if value.isdigit() else value for name, value in pairs}
    return Row(section, workload, sizes, passes, targets, **options)


def both_passes(workload, sizes, forward=(), both=(), headline=False):
    return [
        row(MAIN, workload, sizes, FORWARD, *forward),
        row(MAIN, workload, sizes, BOTH, *both, headline=headline),
    ]


def serving(workload, batches, new, sizes=""):
    """The time to the first token and the rate over `new`, after short and long prompts."""
    return [
        row(MAIN, workload, f"B={batch} T={prompt} new={count} {sizes}", FORWARD)
        for batch in batches
        for prompt in (8, 400)
        for count in (1, new)
    ]


def untuned(workload, base, changes, passes=BOTH):
    return [row(UNTUNED, workload, f"{base} {change}", passes) for change in changes]


def curve(workload, base, axis, values, passes=BOTH):
    return [row(CURVES, workload, f"{base} {axis}={value}", passes, axis=axis) for value in values]


def without(rows, *names):
    return [replace(row, without=row.without + names) for row in rows]


def times(value, versus):
    return Target("kernel_s", value, versus)


def faster(value):
    return Target("wall_s", value, "original")


def within(seconds, contender="slotfuse"):
    return Target("wall_s", seconds, contender=contender)


GSA, SCAN, KNN = "gated_slot_attention", "gated_scan", "knn_graph + laplacian"
CONNECTIVITY, LOSS = "algebraic_connectivity", "linear_cross_entropy"
CLOUDS = "euclidean knn"
TWICE_SCIPY = Target("wall_s", 2, "SciPy")
TWICE_BOTH = (TWICE_SCIPY, Target("wall_s", 2, "scikit-learn"))
ROW_OPS = ("rms_norm", "add_rms_norm", "swiglu", "packed_swiglu")
FIELD_OPS = ("normalized_laplacian", "laplacian_apply", "total_variation", "synchrony")
GRAPH_OPS = ("knn", CLOUDS, KNN, *FIELD_OPS, CONNECTIVITY)
# A GPU compares ops by kernel time, which compiling slotfuse's would not change.
ON_A_CPU = ("SciPy", FALLBACK, COMPILED_OP, WITHOUT_ONEDNN)
FALLBACK_KEEPS_UP = Target("wall_s", 1, "original", contender=FALLBACK)
HALF_OF_FLA = Target("peak_bytes", 2, "FLA")
DTYPES = ("dtype=float32", "dtype=float16")
HEAD_SIZES = ("D=32", "D=80", "D=128")
SLOT_COUNTS = ("M=8", "M=32", "M=64")


def gpu_ops():
    """The targets are ratios on an H100."""
    cdm, graphs = "B=32 T=256 H=8 G=4 D=48", "B=32 J=256 F=16 k=16"
    long, wide = "B=8 T=4096 H=16 G=4 D=64 M=16", "B=8 T=2048 H=4 G=4 D=128 M=64"
    large_heads = "B=8 T=4096 H=32 G=8 D=128"
    return [
        *both_passes(GSA, f"{cdm} M=16", [times(12, "FLA")], [times(9, "FLA"), HALF_OF_FLA], True),
        *both_passes(GSA, long, [times(14, "FLA")], [times(10, "FLA"), HALF_OF_FLA]),
        *both_passes(GSA, wide, [times(3, "FLA")], [times(3, "FLA"), HALF_OF_FLA], True),
        *both_passes(
            SCAN, "B=32 T=256 M=16 D=384", [times(3.7, "FLA")], [times(5, "accelerated")], True
        ),
        *both_passes(
            "slot_attention", f"{cdm} M=16", [times(3.2, COMPILER)], [times(2.6, COMPILER)]
        ),
        *both_passes("slot_gates", "B=32 T=256 M=16"),
        *both_passes("rms_norm", "N=8192 D=384", both=[times(1.4, COMPILER)]),
        *both_passes("rms_norm", "N=32768 D=4096", both=[Target("copy_share", 0.95)]),
        *both_passes("add_rms_norm", "N=8192 D=384"),
        *both_passes("rope", cdm),
        *both_passes("rms_norm_rope", cdm, both=[times(2, COMPILER)], headline=True),
        *both_passes("rms_norm_rope", large_heads, both=[times(1.7, COMPILER)]),
        *both_passes(
            "belt_shift",
            "B=16 S=64 D=512",
            both=[times(7, COMPILER), Target("kernel_s", 8 * US)],
            headline=True,
        ),
        *both_passes(LOSS, "N=8192 D=384 V=50257", both=[times(1, "Liger")]),
        row(MAIN, LOSS, "N=8192 D=2048 V=128256", BOTH),
        *both_passes("swiglu", "N=8192 D=14336", both=[Target("copy_share", 0.9)]),
        *both_passes("packed_swiglu", "N=8192 D=1024"),
        row(MAIN, "knn", graphs, FORWARD),
        row(MAIN, CLOUDS, "B=32 J=1024 F=3 k=16", FORWARD),
        row(MAIN, KNN, graphs, FORWARD, times(7, COMPILER), headline=True),
        row(MAIN, KNN, "B=8 J=2048 F=32 k=16", FORWARD, times(6.7, COMPILER)),
        *[row for op in FIELD_OPS for row in both_passes(op, graphs)],
        row(
            MAIN,
            CONNECTIVITY,
            graphs,
            FORWARD,
            Target("wall_s", 230, "CuPy"),
            Target("kernel_s", 60 * US),
            headline=True,
        ),
    ]


def gpu_models():
    cdm = (within(25 * MS), within(8 * MS, CAPTURED), Target("peak_bytes", 2.5 * GB))
    conveyer = (within(150 * MS), within(22 * MS, CAPTURED), Target("peak_bytes", 3 * GB))
    conveyer += (Target("launches", 3600),)
    field_step = (within(0.3 * MS, CAPTURED), Target("launches", 60))
    rates = {"CDM generation": 4000, "Conveyer generation": 2500}
    return [
        *both_passes("CDM block", "B=32 T=256"),
        *both_passes("CDM training", "B=32 T=256", both=[Target("launches", 450)]),
        row(MAIN, "CDM training", "B=32 T=256", STEP, *cdm, headline=True),
        row(MAIN, "Conveyer shift_belt_left", "B=16", BOTH),
        *both_passes("Conveyer training", "B=16 T=160 ticks=16", both=conveyer, headline=True),
        *[
            row(
                MAIN, name, "B=1 T=32 new=256", FORWARD, Target("tokens_per_s", rate), headline=True
            )
            for name, rate in rates.items()
        ],
        *[each for name in rates for each in serving(name, (1, 32), 64)],
        row(MAIN, "N-Transformer step", "B=32", FORWARD, *field_step, headline=True),
        row(MAIN, "N-Transformer sequence", "B=32 T=32", FORWARD),
        row(MAIN, "N-Transformer training", "B=32 T=128", STEP),
        row(MAIN, "Qwen3 training", "B=4 T=1024", STEP),
    ]


def gpu_host_time():
    """At these sizes the GPU is idle, so wall time is the cost of the call."""
    heads = "B=1 T=64 H=8 G=4 D=48"
    calls = {
        "slot_gates": "B=1 T=64 M=16",
        "slot_attention": f"{heads} M=16",
        "rms_norm": "N=64 D=384",
        "add_rms_norm": "N=64 D=384",
        "rope": heads,
        "rms_norm_rope": heads,
        "belt_shift": "B=1 S=64 D=512",
        "swiglu": "N=64 D=1024",
    }
    return [
        row(HOST, GSA, f"{heads} M=16", FORWARD, within(90 * US)),
        *[row(HOST, op, sizes, FORWARD, within(35 * US)) for op, sizes in calls.items()],
    ]


def gpu_other_shapes():
    heads, scan = "B=32 T=256 H=8 G=4 D=48", "B=32 T=256 M=16 D=384"
    graphs, nodes = "B=4 J=256 F=16 k=16", ("J=64", "J=500", "J=4096")
    lengths, packed = ("B=1 T=32768", "B=8 T=1000"), "B=1 T=8192 packed=32"
    slots = (*lengths, *SLOT_COUNTS, *DTYPES)
    return [
        *untuned(GSA, f"{heads} M=16", (*slots, *HEAD_SIZES, "per_head=1", packed)),
        *untuned(GSA, "B=8 T=4096 H=16 G=4 D=64 M=16", ["per_head=1"]),
        *untuned(GSA, "B=8 T=2048 H=4 G=4 D=128 M=64", ["per_head=1"]),
        *untuned(SCAN, scan, (*slots, packed)),
        *untuned("slot_attention", f"{heads} M=16", (*SLOT_COUNTS, *HEAD_SIZES, *DTYPES)),
        *untuned("rms_norm", "N=8192 D=384", ("D=1000", "N=512 D=65536", *DTYPES)),
        *untuned("rms_norm_rope", heads, (*lengths, *HEAD_SIZES, *DTYPES)),
        *untuned("belt_shift", "B=16 S=64 D=512", ("B=1", "S=50 D=1000", *DTYPES)),
        *untuned(LOSS, "N=4096 D=512 V=32000", ("V=4096", "V=262144", *DTYPES)),
        *untuned("packed_swiglu", "N=8192 D=1408", ("D=1365", *DTYPES)),
        *untuned(KNN, graphs, nodes, FORWARD),
        *untuned(CONNECTIVITY, graphs, nodes, FORWARD),
        *[row for op in FIELD_OPS[1:] for row in untuned(op, graphs, nodes)],
        *curve(GSA, f"{heads} B=8 M=16", "T", (256, 1024, 2560, 8192)),
        *curve(GSA, f"{heads} M=16", "B", (32, 320)),
        *curve(GSA, f"{heads} M=16", "M", (8, 16, 32, 64, 128)),
        *curve(SCAN, f"{scan} B=8", "T", (256, 1024, 2560, 8192)),
        *curve(SCAN, scan, "B", (32, 320)),
        *curve(SCAN, scan, "M", (8, 16, 32, 64, 128)),
        *curve(KNN, graphs, "J", (64, 256, 1024, 4096), FORWARD),
        *curve(CONNECTIVITY, graphs, "J", (64, 256, 1024, 4096), FORWARD),
    ]


def gpu_full():
    rows = gpu_ops() + gpu_host_time() + gpu_models() + without(gpu_other_shapes(), "original")
    return without(rows, "scikit-learn", *ON_A_CPU)


def gpu_quick():
    """The ops' main shapes, without the contenders that take minutes to build."""
    rows = without(gpu_ops(), "FLA", "accelerated-scan", "CuPy", *ON_A_CPU)
    return [
        row if any(t.versus == COMPILER for t in row.targets) else without([row], COMPILER)[0]
        for row in rows
        if row.targets
    ]


def cpu_ops():
    heads, graphs = "B=4 T=256 H=8 G=4 D=48", "B=8 J=256 F=16 k=16"
    rows = [
        *both_passes(GSA, f"{heads} M=16", headline=True),
        *both_passes(SCAN, "B=4 T=256 M=16 D=48"),
        *both_passes("slot_attention", f"{heads} M=16"),
        *both_passes("slot_gates", "B=4 T=256 M=16"),
        *both_passes("slot_gates", "B=32 T=256 M=16"),
        *both_passes("rms_norm", "N=1024 D=384"),
        *both_passes("add_rms_norm", "N=1024 D=384"),
        *both_passes("rope", heads),
        *both_passes("rms_norm_rope", heads),
        *both_passes("belt_shift", "B=4 S=64 D=512"),
        row(MAIN, LOSS, "N=1024 D=128 V=16001", BOTH),
        *both_passes("swiglu", "N=1024 D=1024"),
        *both_passes("packed_swiglu", "N=1024 D=1024"),
        row(MAIN, "knn", graphs, FORWARD, faster(1), *TWICE_BOTH),
        row(MAIN, CLOUDS, "B=16 J=1024 F=3 k=16", FORWARD, *TWICE_BOTH, without=(COMPILER,)),
        row(MAIN, KNN, graphs, FORWARD, faster(5), headline=True),
        row(MAIN, KNN, "B=1 J=2048 F=16 k=16", FORWARD, faster(8), without=(COMPILER,)),
        *[row for op in FIELD_OPS for row in both_passes(op, graphs)],
        row(MAIN, CONNECTIVITY, graphs, FORWARD, faster(25), TWICE_SCIPY, headline=True),
        row(MAIN, CONNECTIVITY, "B=1 J=2048 F=16 k=16", FORWARD, faster(200)),
    ]
    rows = [replace(row, targets=row.targets or (faster(1),)) for row in rows]
    return [
        replace(row, targets=(*row.targets, FALLBACK_KEEPS_UP))
        if row.workload in GRAPH_OPS
        else row
        for row in rows
    ]


def on_any_cpu(target):
    """Only some CPUs take their products from oneDNN, so the report judges the other way too."""
    return [target, replace(target, contender=WITHOUT_ONEDNN)]


def cpu_models():
    near_its_products = Target("wall_s", 1 / 1.3, PRODUCTS)
    return [
        *both_passes("CDM block", "B=4 T=256", both=on_any_cpu(near_its_products), headline=True),
        row(MAIN, "CDM training", "B=2 T=128 n_layers=2 vocab_size=4096", STEP, headline=True),
        row(MAIN, "CDM generation", "B=1 T=32 new=32", FORWARD, faster(1.5), headline=True),
        *serving("CDM generation", (1,), 32),
        *serving("CDM generation", (32,), 8, "n_layers=1 vocab_size=4096"),
        row(MAIN, "Conveyer shift_belt_left", "B=4", BOTH),
        *both_passes(
            "Conveyer training",
            "B=2 T=160 ticks=4 n_layers=2",
            both=on_any_cpu(faster(1.15)),
            headline=True,
        ),
        row(MAIN, "Conveyer generation", "B=1 T=32 new=8 n_layers=2", FORWARD, headline=True),
        row(
            MAIN,
            "N-Transformer step",
            "B=4 d=512 vocab_size=4096",
            FORWARD,
            faster(5),
            headline=True,
        ),
        row(MAIN, "N-Transformer sequence", "B=2 T=16 d=512 vocab_size=4096", FORWARD),
        row(MAIN, "N-Transformer training", "B=2 T=32 d=128 n_layers=2 J=64", STEP),
        row(MAIN, "Qwen3 training", "B=1 T=128 num_hidden_layers=1 vocab_size=4096", STEP),
    ]


def cpu_other_shapes():
    heads, scan, graphs = "B=1 T=256 H=8 G=4 D=48", "B=1 T=256 M=16 D=32", "B=2 J=256 F=16 k=16"
    slots = ("T=8", "T=1000", *SLOT_COUNTS)
    return [
        *untuned(GSA, f"{heads} M=16", (*slots, *HEAD_SIZES, "per_head=1", "packed=8")),
        *untuned(SCAN, scan, (*slots, "packed=8")),
        *untuned("rms_norm_rope", heads, (*HEAD_SIZES, "dtype=bfloat16", "dtype=float16")),
        *[row for op in ROW_OPS for row in untuned(op, "", ("N=64 D=384", "N=4096 D=1024"))],
        *untuned(LOSS, "N=1024 D=128", ("V=256", "V=4096")),
        *untuned(KNN, graphs, ("J=64", "J=500", "B=1 J=4096"), FORWARD),
        *untuned(CONNECTIVITY, graphs, ("J=64", "J=500"), FORWARD),
        *untuned(CLOUDS, graphs, ("B=256 J=64 F=3", "J=1024 F=128"), FORWARD),
        *without(untuned(CLOUDS, graphs, ["B=1 J=16384 F=3"], FORWARD), "plain"),
        *curve(GSA, f"{heads} M=16", "T", (256, 1024, 2560)),
        *curve(GSA, f"{heads} M=16", "B", (1, 10)),
        *curve(GSA, f"{heads} M=16", "M", (8, 16, 32, 64)),
        *curve(SCAN, scan, "T", (64, 256, 640)),
        *curve(KNN, graphs, "J", (64, 256, 1024), FORWARD),
        *curve(CONNECTIVITY, graphs, "J", (64, 256, 1024), FORWARD),
    ]


def cpu_full():
    """Compiling for a CPU takes seconds a graph, so only each op's last row is compiled."""
    ops = cpu_ops()
    last = {row.workload: row for row in ops if COMPILER not in row.without}
    ops = [row if row is last.get(row.workload) else without([row], COMPILER)[0] for row in ops]
    return ops + without(cpu_models() + without(cpu_other_shapes(), "original"), COMPILER)


def tiny():
    """Every workload and every part of the report, in seconds."""
    heads, graphs = "B=2 T=8 H=4 G=2 D=16", "B=2 J=16 F=4 k=3"
    small = "vocab_size=64 d_model=32 n_heads=2 d_ff=32"
    cdm, conveyer = f"{small} n_kv_heads=1 n_layers=1", f"{small} belt_size=20"
    field = "d=32 J=16 k=4 K=3"
    qwen = "vocab_size=64 hidden_size=32 intermediate_size=32 num_hidden_layers=1 head_dim=8"
    ops = {
        GSA: f"{heads} M=4",
        SCAN: "B=2 T=8 M=4 D=16",
        "slot_attention": f"{heads} M=4",
        "slot_gates": "B=2 T=8 M=4",
        "rms_norm": "N=8 D=16",
        "add_rms_norm": "N=8 D=16",
        "rope": heads,
        "rms_norm_rope": heads,
        "belt_shift": "B=2 S=8 D=16",
        LOSS: "N=8 D=16 V=50",
        "swiglu": "N=8 D=16",
        "packed_swiglu": "N=8 D=16",
        **dict.fromkeys(FIELD_OPS, graphs),
        "Conveyer shift_belt_left": f"B=2 {conveyer}",
        "Conveyer training": f"B=2 T=32 ticks=2 n_layers=1 {conveyer}",
    }
    rows = [
        *[row(MAIN, op, sizes, BOTH) for op, sizes in ops.items()],
        *[row(MAIN, op, graphs, FORWARD) for op in ("knn", CLOUDS, KNN, CONNECTIVITY)],
        *both_passes("CDM block", f"B=2 T=8 {cdm}", [], [faster(1)], True),
        row(MAIN, "CDM training", f"B=2 T=8 {cdm}", STEP),
        row(MAIN, "CDM generation", f"B=1 T=4 new=4 {cdm}", FORWARD),
        row(MAIN, "Conveyer generation", f"B=1 T=4 new=4 n_layers=1 {conveyer}", FORWARD),
        row(MAIN, "N-Transformer step", f"B=2 vocab_size=64 {field}", FORWARD),
        row(MAIN, "N-Transformer sequence", f"B=2 T=3 vocab_size=64 {field}", FORWARD),
        row(MAIN, "N-Transformer training", f"B=2 T=4 n_layers=1 {field}", STEP),
        row(MAIN, "Qwen3 training", f"B=2 T=8 {qwen}", STEP),
        *untuned(GSA, f"{heads} M=4", ["B=1 packed=3 per_head=1 dtype=bfloat16"]),
        *curve(SCAN, "B=1 M=4 D=16", "T", (8, 16, 80)),
    ]
    return without(rows, COMPILER, COMPILED, "FLA", "accelerated-scan")


@dataclass(frozen=True)
class Selection:
    """`rows` and `tests` go by the type of the device."""

    rows: dict  # functions that return the rows
    seconds: float  # for the repeats of one timing
    unlisted: str | None = None  # "usual" or "tiny": the sizes for ops that have no row here
    check: bool = False  # whether `slotfuse check` runs
    tests: dict = field(default_factory=lambda: {"cuda": (), "cpu": ()})  # arguments for pytest
    sanitized: str = "every_tile_setting"  # which of the tests also run under compute-sanitizer


SELECTIONS = {
    "full": Selection(
        {"cuda": gpu_full, "cpu": cpu_full},
        seconds=0.3,
        unlisted="usual",
        check=True,
        tests={"cuda": ("tests",), "cpu": ()},
    ),
    "quick": Selection(
        {"cuda": gpu_quick, "cpu": lambda: without(cpu_ops(), COMPILER, "FLA")}, seconds=0.2
    ),
    "tiny": Selection(
        {"cuda": lambda: without(tiny(), *ON_A_CPU), "cpu": tiny}, seconds=0.005, unlisted="tiny"
    ),
}
