import pytest

from hpo.errors import InputError
from hpo.tabular.spec.load import load_spec
from hpo.tabular.spec.spaces import full_space, given_space
from hpo.tabular.spec.template import sweep_file
from tests.helpers import ROOT, make_frame, prepared
from trainers import FAMILIES
from trainers.contract import Feature, Shape
from trainers.space import Range

DATA = "data: {path: t.csv, target: y}\n"
MLP = DATA + "models:\n  mlp:\n    space:\n"


def load(tmp_path, text, **flags):
    path = tmp_path / "s.yaml"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return load_spec(path, flags)


def test_a_sweep_file_is_read_as_people_write_it(tmp_path):
    text = MLP + "      weight_decay: {low: 1e-6, high: 1e-1, log: true}\n      depth: {low: 1, high: 5}\n"
    text += "      dropout: {low: 0, high: 0.5}\n      optimizer: [sgd, adam]\n      batch_size: 64\n  lightgbm:\n"
    spec = load(tmp_path, (text + "budget: {time: 1h30m}\nname: no\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert (spec.name, spec.seconds, spec.data.path) == ("no", 5400, str(tmp_path / "t.csv"))
    assert given_space(spec, "mlp") == {
        "weight_decay": Range(1e-6, 0.1, log=True), "depth": Range(1, 5), "dropout": Range(0.0, 0.5),
        "optimizer": ("sgd", "adam"), "batch_size": 64,
    }  # fmt: skip


def test_a_truth_value_with_an_anchor_stays_a_truth_value(tmp_path):
    text = MLP + "      weight_decay: {low: 1e-6, high: 0.1, log: &log true}\n"
    text += "      learning_rate: {low: 1e-4, high: 0.1, log: *log}\n"
    space = given_space(load(tmp_path, text), "mlp")
    assert space == {"weight_decay": Range(1e-6, 0.1, log=True), "learning_rate": Range(1e-4, 0.1, log=True)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA + "budgte: {time: 1m}", r"line 2: budgte: unknown key. Did you mean 'budget'\?"),
        (DATA + "budget:\n  trails: 3", r"line 3: budget.trails: .* 'trials'"),
        (DATA + "budget: {time: soon}", "line 2: budget.time: expected a duration"),
        (DATA + "budget: {trials: true}", "expected a number, found true"),
        (DATA + "metric: rsme", r"line 2: metric: .* 'rmse'"),
        (DATA + "name: ../up", "line 2: name: a name is"),
        (DATA + "models:\n  lightgmb:", r"line 3: models.lightgmb: .* 'lightgbm'"),
        (DATA + "models:\n  mlp: {depth: 3}", "line 3: .* go under `space:`"),
        (DATA + "models:\n  lightgbm:\n    space:\n      num_leafs: 3", r"line 5: .*num_leafs: .* 'num_leaves'"),
        (DATA + "models:\n  xgboost:\n    space: {eta: 0.1, learning_rate: 0.2}", "given twice"),
        (MLP + "      dropout: 1.5", "line 5: .* up to 0.95, found 1.5"),
        (MLP + "      depth: 2.5", "a whole number"),
        (MLP + "      optimizer: [adam, rmsprop]", "one of sgd, .* found 'rmsprop'"),
        (MLP + "      dropout: {low: 0, high: 0.5, log: true}", "low above 0"),
        (MLP + "      dropout: {low: 0.5, high: 0.1}", "is above high"),
        (MLP + "      dropout: {min: 0, max: 0.1}", "unknown key 'min'"),
        (MLP + "      layers: 64-32\n      depth: 2", "either layers or depth"),
        (MLP + "      dropout: {low: 0, high: 0.1}\nsearch: {method: grid}", "a grid needs a list"),
        (DATA + "seed: 1\nseed: 2", "line 3: .*duplicate key"),
        (DATA + "budget: {time: 1m", "not valid YAML"),
        ("name: x", "data.path: this key is required|data: this key is required"),
        ("", "expected keys"),
        ("a: " + "[" * 5000, "nested deeper than 20"),
        ("#" * 200_000, "larger than the limit"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)), "aliases expand"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_file_gets_the_key_the_line_and_the_nearest_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_flags_override_the_file_and_errors_name_the_flag(tmp_path):
    spec = load(
        tmp_path,
        MLP + "      depth: 3\n  xgboost:\nbudget: {time: 9, trials: 4}",
        **{"budget.time": "2m", "models": ["mlp"]},
    )
    assert spec.seconds == 120
    assert spec.budget.trials == 4
    assert list(spec.models) == ["mlp"]
    assert given_space(spec, "mlp") == {"depth": 3}
    with pytest.raises(InputError, match=r"^--time: expected a duration"):
        load(tmp_path, DATA, **{"budget.time": "x"})


@pytest.mark.parametrize(
    ("text", "seconds"), [("", 120), ("budget: {trials: 3}", None), ("search: {method: grid}", None)]
)
def test_the_default_budget(tmp_path, text, seconds):
    assert load(tmp_path, DATA + text).seconds == seconds


def test_a_space_overrides_key_by_key_and_knows_the_libraries_aliases(tmp_path):
    spec = load(tmp_path, MLP + "      layers: 128-256-64\n  lightgbm:\n    space: {subsample: 0.5}")
    shape = Shape(1000, 5, 0, [Feature()])
    mlp = full_space(spec, "mlp", shape)
    lightgbm = full_space(spec, "lightgbm", shape)
    assert mlp["layers"] == "128-256-64"
    assert not isinstance(mlp["depth"], Range)
    assert (lightgbm["bagging_fraction"], lightgbm["learning_rate"]) == (0.5, Range(0.01, 0.3, log=True))


def test_the_file_from_init_loads_and_its_commented_spaces_are_the_built_in_ones(tmp_path):
    found = prepared(tmp_path, make_frame().rename(columns={"y": 'a: "b" #c'}), target='a: "b" #c')
    spec = load(tmp_path, sweep_file(found, tmp_path).replace("      # ", "      "))
    assert (spec.data.target, spec.data.id) == ('a: "b" #c', "id")
    assert all(given_space(spec, model) == FAMILIES[model].space(found.shape) for model in spec.models)


@pytest.mark.parametrize("path", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda path: path.name)
def test_the_example_sweeps_load(path):
    assert load_spec(path, {}).name == path.stem
