"""`hpo` with one technique of its search taken out: python benchmarks/altered.py FUNCTION|none ARGUMENTS..."""

import math
import sys
from dataclasses import replace

from hpo.cli import main
from hpo.search import pruners
from hpo.search.scheduler import Scheduler
from hpo.search.searcher import Study
from trainers import FAMILIES


def no_first_configurations():
    FAMILIES.update({name: replace(family, portfolio=lambda shape: []) for name, family in FAMILIES.items()})


def equal_time():
    Scheduler._promise = lambda self, study: 1 / study.spent(timed=True) if study.trials else math.inf


def no_sizing():
    propose = Study.propose
    Study.propose = lambda self, allowance: propose(self, math.inf)


def no_screening():
    pruners.SCREENED_ROWS = math.inf


if __name__ == "__main__":
    if (name := sys.argv.pop(1)) != "none":
        globals()[name]()
    main()
