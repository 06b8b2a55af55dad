"""`hpo` with one technique of its search taken out: python benchmarks/altered.py FUNCTION|none ARGUMENTS..."""

import math
import sys
from dataclasses import replace

from hpo.cli import main
from hpo.search.scheduler import Scheduler
from hpo.search.searcher import Searcher
from trainers import FAMILIES


def no_first_configurations():
    FAMILIES.update({name: replace(family, portfolio=lambda shape: []) for name, family in FAMILIES.items()})


def equal_time():
    Scheduler._promise = lambda self, history, share: 1 / history.seconds_spent if len(history) else math.inf


def no_sizing():
    propose = Searcher.propose
    Searcher.propose = lambda self, allowance: propose(self, math.inf)


if __name__ == "__main__":
    if (name := sys.argv.pop(1)) != "none":
        globals()[name]()
    main()
