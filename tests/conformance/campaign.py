"""Many generated cases against one daemon, from any number of processes.

The cases depend on the seed alone, and not on how many processes share them out.
"""

import functools
import itertools
import multiprocessing
import re
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import hypothesis

import bulkhead

from .compare import Mismatch, actual, mismatch
from .generate import STYLES, cases
from .oracle import error_class

CASES_IN_A_STYLE = 10
CASES_IN_A_SHARE = 500


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    features: Counter = field(default_factory=Counter)  # Of the valid cases.
    mismatches: list = field(default_factory=list)  # Of (Mismatch, the case's JSON).

    def count(self, case, want):
        if want is None or want.error:
            self.outcomes["unspecified" if want is None else error_class(want.error)] += 1
            return
        self.outcomes["valid"] += 1
        arrays = [*case.arrays.values(), *case.arguments.values()]
        sizes = [getattr(array, "size", 1) for array in arrays]
        features = {case.bounds, *re.findall(r"([a-z][a-z_0-9]*)[(=]", case.statement)}
        features |= {array.dtype.type.__name__ for array in case.arrays.values()}
        features |= {"empty operand"} if 0 in sizes else set()
        features |= {"large operand"} if max(sizes, default=0) > 1000 else set()
        features |= {"several statements"} if re.search("[;\n]", case.statement) else set()
        self.features.update(features)

    def add(self, other):
        self.outcomes += other.outcomes
        self.features += other.features
        self.mismatches += other.mismatches

    def mix(self):
        def listed(counter):
            return ", ".join(f"{name} {count}" for name, count in counter.most_common())

        total = self.outcomes.total()
        return f"{total} cases: {listed(self.outcomes)}\nValid cases with: {listed(self.features)}"

    def failures(self, shown=3):
        """The commonest kinds of mismatch first, each with its shortest cases."""
        kinds = defaultdict(list)
        for found, line in sorted(self.mismatches, key=lambda pair: len(pair[1])):
            kinds[found.kind].append(f"  {found.detail[:300]}\n    {line[:1500]}")
        groups = sorted(kinds.items(), key=lambda item: -len(item[1]))
        lines = ["\n".join([f"{len(found)} x {kind}", *found[:shown]]) for kind, found in groups]
        return "\n\n".join([*lines, f"{len(self.mismatches)} mismatches"])


def generated(seed, share, count):
    """A share's cases, each with its expected outcome."""
    styles = []

    @hypothesis.seed(f"{seed}-{share}")
    @hypothesis.settings(
        max_examples=-(-count // CASES_IN_A_STYLE),
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(STYLES)
    def draw(style):
        styles.append(style)

    draw()
    batches = (
        itertools.islice(cases(style, f"{seed}-{share}-{number}"), CASES_IN_A_STYLE)
        for number, style in enumerate(itertools.cycle(styles))
    )
    return itertools.islice(itertools.chain.from_iterable(batches), count)


def _run_share(socket, seed, total, share):
    report = Report()
    count = min(CASES_IN_A_SHARE, total - share * CASES_IN_A_SHARE)
    with bulkhead.connect(socket) as db:
        for case, want in generated(seed, share, count):
            report.count(case, want)
            if found := mismatch(want, actual(db, case, prefix=f"conformance.{share}.")):
                report.mismatches.append((found, case.to_json()))
    return report


def faults(socket):
    with bulkhead.connect(socket) as db:
        counters = db.status()["counters"]
    return counters["faults"] + counters["respawns"]


def run(socket, total, seed, jobs=1):
    report, before = Report(), faults(socket)
    run_share = functools.partial(_run_share, socket, seed, total)
    shares = range(-(-total // CASES_IN_A_SHARE))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for part in pool.map(run_share, shares):
            report.add(part)
    if faults(socket) != before:
        report.mismatches.append((Mismatch("a worker died", "see the daemon's log"), ""))
    return report
