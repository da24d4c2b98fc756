"""As many light maps as `BENCH_BUILDERS` says, each with a source and a target of its own."""

import os

from live import Double, store

__builders__ = [
    Double(store(f"source{n}", "k"), store(f"target{n}", "k"), name=f"double{n}")
    for n in range(int(os.environ["BENCH_BUILDERS"]))
]
