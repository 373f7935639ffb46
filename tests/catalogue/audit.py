"""All of OpInfo: derivatives to order 3 inside `any_order`, and the block against the outside.

    python -m tests.catalogue.audit [--samples N] [PATTERN]

It fails on any finding that `explained.py` does not account for.
"""

import argparse
import collections
import multiprocessing
import re
import sys
import warnings

import torch

from nthgrad._catalogue import table
from nthgrad._core.private import dispatcher
from tests.catalogue import derivatives, explained, parity, samples


def audit(name, count, is_thorough=False):
    """Return how many lines were judged, and the findings that nothing explains."""
    judged, found = derivatives.findings(name, count, is_thorough)
    found = {
        label: wrong
        for label, wrong in found.items()
        if not explained.derivative(name, label, wrong.values())
    }
    for label, aspects in parity.findings(name, count).items():
        found[f"against the outside, {label}"] = aspects
    return judged, found


def _job(arguments):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return arguments[0], *audit(*arguments)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--samples", type=int, default=3, help="of each entry and dtype")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    names = [name for name in samples.ENTRIES if re.search(options.pattern, name)]
    lines = failures = 0
    with multiprocessing.Pool(options.processes) as pool:
        for name, judged, found in pool.imap_unordered(_job, [(n, options.samples) for n in names]):
            lines, failures = lines + judged, failures + bool(found)
            for label, wrong in found.items():
                (route, text), *others = wrong.items()
                print(f"{name}, {label}: {route} {text} (and {len(others)} more)", flush=True)
    refused = [name for name in names if name in explained.REFUSED]
    print(f"{len(names)} entries along {lines} lines: {failures} fail, {len(refused)} are refused.")
    operators = {name.partition(".")[0] for name in dispatcher.differentiable_operators()}
    print("ATen's operators:", dict(collections.Counter(map(table.status, operators))))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
