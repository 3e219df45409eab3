"""Prints a step's launches, bytes moved and peak memory on a GPU. They are counted, not timed."""

import argparse
import sys
from pathlib import Path

import torch

from bench.counting.works import CONTENDERS, WORKS, count
from bench.trial import Missing

_OTHERS_CODE = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


def with_line(name):
    """`name`, after the node of the backward pass or the line of the model that is running."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_OTHERS_CODE):
        frame = frame.f_back
    if node := torch._C._current_autograd_node():
        return f"{node.name()} {name}"
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {name}"


def size(text):
    name, _, value = text.partition("=")
    return name, int(value) if value.isdigit() else float(value)


def show(title, counted, by, top):
    print(
        f"{title}: {counted.total_launches:,.0f} launches, {counted.total_moved / 1e9:.3f} GB "
        f"moved, {counted.peak_bytes / 1e9:.3f} GB at the peak"
    )
    column = {"launches": counted.launches, "bytes": counted.moved}.get(by)
    names = counted.launches if column is None else dict(column.most_common())
    for name in list(names)[:top]:
        figures = f"{counted.launches[name]:8,.0f} launches {counted.calls[name]:8,.0f} calls"
        print(f"{figures} {counted.moved[name] / 1e6:10,.1f} MB  {name}")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m bench.counting", description=__doc__)
    add = parser.add_argument
    add("works", nargs="+", choices=WORKS, metavar="work", help=", ".join(WORKS))
    add("--of", nargs="+", choices=CONTENDERS, default=["ours"], help="whose model is counted")
    add("--sizes", nargs="+", type=size, default=[], metavar="NAME=VALUE", help="such as B=8")
    add("--dtype", choices=("bfloat16", "float16", "float32"))
    add("--optimizer", action="store_true", help="end a training step with fused AdamW")
    add("--sampled", action="store_true", help="draw tokens by the default sampler, not greedily")
    add("--lines", action="store_true", help="tell operators apart by the line that calls them")
    add("--by", choices=("launches", "bytes", "order"), default="launches", help="how to sort")
    add("--top", type=int, default=25, help="how many operators to list")
    options = parser.parse_args(arguments)
    settings = {name: getattr(options, name) for name in ("dtype", "optimizer", "sampled")}
    settings |= dict(options.sizes, label=with_line if options.lines else str)
    for work in options.works:
        for contender in options.of:
            title = f"{work}, {contender}"
            try:
                show(title, count(work, contender, **settings), options.by, options.top)
            except Missing as reason:
                print(f"{title}: not counted, since {reason}")


if __name__ == "__main__":
    main()
