"""A sweep's phases, on a real database."""

from hpo.runtime import lifecycle
from hpo.runtime.connect import connect
from hpo.runtime.lifecycle import Phase, phase_of
from hpo.runtime.submit import submit
from hpo.settings import Settings
from hpo.spec.types import Budget
from hpo.storage.folder import SweepFolder
from hpo.storage.trial_writer import TrialWriter
from hpo.storage.trials import Claim, Configuration, Record
from tests.runtime.toy import Bowl, BowlSubmission


def submitted(tmp_path):
    submission = BowlSubmission()
    submission.spec = submission.spec.model_copy(update={"budget": Budget(time="1h")})
    return submit(connect(Settings.resolve(tmp_path)), submission, started=None)


def phase_after(storage, change, *arguments):
    with storage.locked():
        change(storage, *arguments)
    return phase_of(SweepFolder(storage))


def complete_a_trial(storage):
    folder = SweepFolder(storage)
    writer = TrialWriter(storage)
    configuration = Configuration(params={"x": 0.5}, cost=1)
    claim = Claim(worker="w", owner=folder.owner, started=0)
    with storage.locked():
        trial_id = writer.start("walk", configuration, claim, {})
    folder.trial_folder(trial_id).mkdir(parents=True)
    (folder.trial_folder(trial_id) / "curves.json").write_text("{}")
    with storage.locked():
        record = Record(**vars(configuration), **vars(claim), score=1, other_scores=[1])
        writer.finish(storage.trials[trial_id], "complete", record)


def test_a_sweep_waits_runs_stops_gets_its_result_and_can_start_again(tmp_path):
    storage = submitted(tmp_path)
    assert phase_of(SweepFolder(storage)) is Phase.WAITING
    assert phase_after(storage, lifecycle.start_clock) is Phase.RUNNING
    complete_a_trial(storage)
    assert phase_after(storage, lifecycle.stop) is Phase.STOPPING
    assert phase_after(storage, lifecycle.finish, Bowl(storage).finalize(), storage.clock) is Phase.PUBLISHING
    assert phase_after(storage, lifecycle.reopen) is Phase.STOPPING
    assert storage.result is None
    assert phase_after(storage, lifecycle.start, 0) is Phase.RUNNING


def test_a_sweep_past_its_deadline_is_overdue_only_once_it_has_a_trial_to_deliver(tmp_path):
    storage = submitted(tmp_path)
    assert phase_after(storage, lifecycle.start, 3601) is Phase.RUNNING
    complete_a_trial(storage)
    assert phase_of(SweepFolder(storage)) is Phase.OVERDUE


def test_a_sweep_that_was_started_again_while_its_result_was_built_goes_on_running(tmp_path):
    storage = submitted(tmp_path)
    complete_a_trial(storage)
    clock = storage.clock
    phase_after(storage, lifecycle.start, 0)
    assert phase_after(storage, lifecycle.finish, Bowl(storage).finalize(), clock) is Phase.RUNNING


def test_a_trial_that_completes_after_the_result_was_stored_makes_it_due_again(tmp_path):
    storage = submitted(tmp_path)
    phase_after(storage, lifecycle.start, 3601)
    complete_a_trial(storage)
    assert phase_after(storage, lifecycle.finish, Bowl(storage).finalize(), storage.clock) is Phase.PUBLISHING
    complete_a_trial(storage)
    assert phase_of(SweepFolder(storage)) is Phase.OVERDUE
