"""The scheduler decides from stored trials and the time left, and from nothing else."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from hpo.search.plan import StudyPlan
from hpo.search.scheduler import Scheduler, TimeLeft
from hpo.spec.types import Spec
from hpo.storage.trial_index import TrialIndex
from hpo.storage.trials import Configuration, Goal, Trial, fields_of
from trainers.space import Range

LOSS = Goal("loss")
NO_LIMIT = TimeLeft()


def plan(model, **fields):
    return StudyPlan(model=model, space={"x": Range(0.0, 1.0)}, defaults={"x": 0.5}, **fields)


def make_scheduler(*plans, shares=None, after_trial=0, **settings):
    spec = Spec(name="s", metric="loss", models={each.model: {} for each in plans}, **settings)
    return Scheduler(spec, LOSS, plans, lambda leaders: shares or {}, after_trial)


def add(trials, model, state="complete", **fields):
    """Store a trial, as a worker would."""
    trial_id = len(trials) + 1
    number = sum(trial.model == model for trial in trials.values())
    known = {"params": {"x": trial_id / 1000}, "cost": 1, "worker": "w", "owner": "o", "started": trial_id}
    if state != "running":
        known |= {"ended": trial_id + 1, "seconds": 1}
    if state == "complete":
        known |= {"score": 1.0}
    trials.put(Trial(id=trial_id, model=model, number=number, state=state, **known | fields))
    return trials[trial_id]


def start(scheduler, trials, time_left=NO_LIMIT):
    decision = scheduler.choose(trials, time_left, scheduler.plans)
    return decision and add(trials, decision.plan.model, "running", **fields_of(Configuration, decision.configuration))


def complete(trials, trial):
    trials.put(replace(trial, state="complete", score=1.0, seconds=1, ended=trial.started + 1))


def essentials(decision):
    return decision.plan.model, decision.configuration, decision.max_seconds, decision.limits


@pytest.mark.parametrize("method", ["tpe", "random"])
def test_a_new_scheduler_given_the_trials_in_any_order_decides_as_the_one_that_saw_them_run(method):
    def fresh():
        portfolio = [{"x": 0.1}, {"x": 0.9}]
        plans = (plan("a", portfolio=portfolio), plan("b", cost=lambda params: 1 + 5 * params["x"]))
        return make_scheduler(*plans, shares={"a": 0.7, "b": 0.3}, search={"method": method})

    rng = random.Random(0)
    live = fresh()
    trials = TrialIndex()
    for step in range(40):
        time_left = TimeLeft(budget=100, seconds=100 - 2 * step)
        shuffled = TrialIndex(rng.sample(list(trials.values()), len(trials)))
        replayed = fresh().choose(shuffled, time_left, ["a", "b"])
        assert essentials(replayed) == essentials(live.choose(trials, time_left, ["a", "b"]))
        start(live, trials, time_left)
        running = trials.having("running")
        if len(running) == 3:  # they end in another order than they began
            trial = rng.choice(running)
            state = rng.choice(["complete"] * 4 + ["pruned", "failed"])
            score = abs(trial.params["x"] - 0.3) + 1
            measured = {"score": score if state == "complete" else None, "stages": [2 * score, score]}
            trials.put(replace(trial, state=state, seconds=rng.uniform(0.5, 3), ended=step + 2, **measured))
    assert min(Counter(trial.model for trial in trials.values()).values()) > 5
    assert replayed.limits


def test_each_study_gets_a_trial_and_then_time_follows_its_share_of_the_result():
    scheduler = make_scheduler(plan("a"), plan("b"), plan("c"), shares={"a": 0.75, "b": 0.25})
    trials = TrialIndex()
    for _ in range(30):
        complete(trials, start(scheduler, trials))
    models = [trial.model for trial in trials.values()]
    assert models[:3] == ["a", "b", "c"]
    counts = Counter(models)
    assert counts["a"] >= 2 * counts["b"]
    assert counts["b"] >= 2 * counts["c"]
    assert counts["c"] > 1  # a study with no share can still catch up


def test_a_budget_of_trials_counts_running_and_pruned_trials_but_not_failed_ones():
    scheduler = make_scheduler(plan("a"), budget={"trials": 3})
    trials = TrialIndex()
    for state in ("complete", "failed", "pruned"):
        add(trials, "a", state)
    assert start(scheduler, trials).number == 3
    assert start(scheduler, trials) is None


def test_a_trial_that_was_handed_back_runs_before_any_new_one_but_only_where_its_model_may():
    scheduler = make_scheduler(plan("a"), plan("b"))
    trials = TrialIndex()
    waiting = add(trials, "b", "waiting")
    assert scheduler.choose(trials, NO_LIMIT, ["a", "b"]).configuration == waiting
    assert scheduler.choose(trials, NO_LIMIT, ["a"]).plan.model == "a"


def test_with_no_time_left_trials_start_only_until_there_is_a_result():
    scheduler = make_scheduler(plan("a"), plan("b"))
    none_left = TimeLeft(budget=1, seconds=-1)
    trials = TrialIndex()
    add(trials, "a", "failed")
    last_hope = start(scheduler, trials, none_left)
    assert last_hope.model == "b"
    assert start(scheduler, trials, none_left) is None
    trials.put(replace(last_hope, state="failed"))
    assert start(scheduler, trials, none_left) is None


def test_a_trial_is_made_cheaper_to_fit_and_its_time_is_capped():
    costly = StudyPlan(
        model="a",
        space={"rounds": Range(1, 1000)},
        defaults={"rounds": 1000},
        portfolio=[{"rounds": 1000}],
        cost=lambda params: params["rounds"],
        cost_parameter=("rounds", 0.5),
    )
    time_left = TimeLeft(budget=100, seconds=100)  # of which one trial is sized for 40%
    decision = make_scheduler(costly).choose(TrialIndex(), time_left, ["a"])
    assert (decision.configuration.params, decision.max_seconds) == ({"rounds": 31}, 80)
    capped = make_scheduler(costly, budget={"trial_time": 10}).choose(TrialIndex(), time_left, ["a"])
    assert capped.max_seconds == 9


def test_a_gpu_prefers_the_studies_that_gain_from_it():
    scheduler = make_scheduler(plan("a"), plan("b", gains_from_gpu=True))
    chosen = [scheduler.choose(TrialIndex(), NO_LIMIT, ["a", "b"], prefer_gpu=flag) for flag in (False, True)]
    assert [decision.plan.model for decision in chosen] == ["a", "b"]


def test_a_study_that_keeps_failing_leaves_the_budget_to_the_others_until_the_next_run():
    trials = TrialIndex()
    for _ in range(3):
        add(trials, "a", "failed")
    assert make_scheduler(plan("a"), plan("b")).open_models(trials, NO_LIMIT) == ["b"]
    assert make_scheduler(plan("a"), plan("b"), after_trial=3).open_models(trials, NO_LIMIT) == ["a", "b"]
