import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris, make_classification
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    StratifiedKFold,
    TimeSeriesSplit,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import check_estimator

import tsmix
from tests.support import reference
from tests.support.estimators import CentroidMargins, Centroids
from tests.support.pages import run_page
from tsmix.sklearn import CalibratedClassifier

X, NUMBERS = make_classification(400, 6, n_informative=4, n_classes=3, flip_y=0.1, random_state=0)
Y = np.array(["emu", "cat", "dog"])[NUMBERS]
WEIGHTS = np.random.default_rng(0).integers(0, 4, 400)


def tempered(estimator, **options):
    return CalibratedClassifier(estimator, method="temperature", **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["temperature", "auto"])
def test_the_estimator_checks(method):
    model, failing = CalibratedClassifier(LogisticRegression(), method=method), {}
    if method == "auto":
        names = (f"check_sample_weight_equivalence_on_{x}_data" for x in ("dense", "sparse"))
        failing = dict.fromkeys(names, "to a prior, a row is one observation whatever its weight")
    results = check_estimator(model, expected_failed_checks=failing)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize(
    "estimator", [LinearSVC(), FrozenEstimator(LinearSVC().fit(X[::2], Y[::2]))], ids=str
)
def test_a_temperature_is_scikit_learns(estimator):
    ours = tempered(estimator).fit(X, Y, sample_weight=WEIGHTS)
    if isinstance(estimator, FrozenEstimator):
        scores, labels = estimator.decision_function(X), np.searchsorted(ours.classes_, Y)
        expected = reference.softmax(scores / reference.temperature(scores, labels, WEIGHTS))
    else:
        peer = CalibratedClassifierCV(estimator, method="temperature", ensemble=False)
        expected = peer.fit(X, Y, sample_weight=WEIGHTS).predict_proba(X)
    again = pickle.loads(pickle.dumps(ours))
    assert_allclose(again.predict_proba(X), expected, atol=1e-5)
    assert (again.predict(X) == np.array(["cat", "dog", "emu"])[expected.argmax(1)]).all()


def test_two_classes_with_a_precomputed_kernel():
    y = Y == "cat"
    direct = tempered(SVC(kernel="linear")).fit(X, y).predict_proba(X)
    assert log_loss(y, direct) < log_loss(y, np.full(400, y.mean())) - 0.05
    kernel = X @ X.T
    assert_allclose(
        tempered(SVC(kernel="precomputed")).fit(kernel, y).predict_proba(kernel), direct
    )


def test_weights_and_groups_reach_a_pipeline_with_or_without_routing():
    groups, cv = np.arange(400) % 7, GroupKFold(3)
    inner = make_pipeline(StandardScaler(with_std=False, with_mean=False), LinearSVC())
    splits = list(cv.split(X, Y, groups))
    peer = CalibratedClassifierCV(LinearSVC(), method="temperature", cv=splits, ensemble=False)
    expected = peer.fit(X, Y, sample_weight=WEIGHTS).predict_proba(X)
    found = tempered(inner, cv=cv).fit(X, Y, sample_weight=WEIGHTS, groups=groups)
    assert_allclose(found.predict_proba(X), expected, atol=1e-5)
    with sklearn.config_context(enable_metadata_routing=True):
        model = tempered(LinearSVC().set_fit_request(sample_weight=True), cv=cv)
        model.fit(X, Y, sample_weight=WEIGHTS, groups=groups)
    assert_allclose(model.predict_proba(X), expected, atol=1e-5)
    with pytest.warns(UserWarning, match="only the calibrator is weighted"):
        tempered(KNeighborsClassifier()).fit(X, Y, sample_weight=WEIGHTS)


def test_a_search_over_a_pipeline():
    model = make_pipeline(StandardScaler(), tempered(KNeighborsClassifier(), cv=TimeSeriesSplit(3)))
    grid = {"calibratedclassifier__estimator__n_neighbors": [1, 15]}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=2, error_score="raise").fit(X, Y)
    assert search.best_index_ == 1
    assert (-search.cv_results_["mean_test_score"] < np.log(3)).all()  # in spite of the zeros


def test_a_class_that_a_fold_never_sees():
    y = np.where(Y == "cat", "dog", Y)
    y[0] = "ant"
    with pytest.warns(UserWarning, match="least populated class"):
        model = tempered(RandomForestClassifier(10, random_state=0)).fit(X[:300], y[:300])
    assert model.classes_.tolist() == ["ant", "dog", "emu"]
    assert log_loss(y[300:], model.predict_proba(X[300:]), labels=model.classes_) < 0.55


class Booster(CentroidMargins):
    """As XGBoost, it takes only the labels 0 to K - 1."""

    def fit(self, X, y):
        assert np.unique(y).tolist() == list(range(y.max() + 1))
        return super().fit(X, y)


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("rare", [1, 10])
def test_a_class_that_only_one_group_has_does_not_move_the_temperature(rare):
    y = np.where(np.arange(400) < rare, 0, NUMBERS + 1)
    x, groups = X + 50 * (y == 0)[:, None], np.arange(400) // 10
    splits = list(GroupKFold(4).split(x, y, groups))
    model = tempered(Booster(), cv=splits).fit(x, y, groups=groups)
    without = [(train[train >= rare] - rare, test[test >= 10] - rare) for train, test in splits]
    expected = tempered(Booster(), cv=without).fit(x[rare:], NUMBERS[rare:])
    assert_allclose(model.predict_proba(X)[:, 1:], expected.predict_proba(X), atol=1e-5)
    assert (model.predict(x[:rare]) == 0).all()


def test_folds_of_sorted_rows_are_refused_and_the_remedy_works():
    x, y = load_iris(return_X_y=True)
    for count, message in (3, "150 of its 150 rows"), (2, "100 of its 150"), (4, "rarer in its"):
        with pytest.raises(ValueError, match=f"{message}.* cv=5"):
            tempered(Centroids(), cv=KFold(count)).fit(x, y)
    assert CalibratedClassifier(LogisticRegression(max_iter=500)).fit(x, y).score(x, y) > 0.95


def test_leave_one_out_is_refused_only_where_it_turns_the_ranking():
    y = np.arange(50) % 10 < 3
    x = np.random.default_rng(0).normal(size=(50, 1)) + y[:, None]
    with pytest.raises(ValueError, match="reverse the ranking"):
        tempered(LogisticRegression(C=1e-3), cv=LeaveOneOut()).fit(x, y)
    model = tempered(LogisticRegression(), cv=LeaveOneOut()).fit(x, y)
    assert log_loss(y, model.predict_proba(x)) < log_loss(y, np.full(50, 0.3)) - 0.05


@pytest.mark.parametrize("routing", [False, True])
def test_a_number_of_folds_keeps_each_group_together(routing):
    groups, memory = np.arange(400) % 80, KNeighborsClassifier(1)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = tempered(memory).fit(X[groups], Y[groups], groups=groups)
    assert log_loss(Y[80:], model.predict_proba(X[80:])) < np.log(3)  # leaked copies give 2 or more


@pytest.mark.parametrize("piped", [False, True])
def test_groups_and_weights_reach_an_inner_search(piped):
    search = GridSearchCV(LinearSVC(), {"C": [1]}, cv=GroupKFold(2))
    inner = make_pipeline("passthrough", search) if piped else search
    options = {"sample_weight": WEIGHTS, "groups": np.arange(400) % 7}
    found, expected = (tempered(x).fit(X, Y, **options) for x in (inner, LinearSVC()))
    assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("sequence", [tuple, list])
def test_a_fit_parameter_with_a_value_for_each_row_is_sliced(sequence):
    inner = make_pipeline(LinearSVC())
    found = tempered(inner).fit(X, Y, linearsvc__sample_weight=sequence(WEIGHTS))
    expected = tempered(inner).fit(X, Y, linearsvc__sample_weight=WEIGHTS)
    assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-5)


class HiddenPairs(Centroids):
    def decision_function(self, X):
        return self.closeness(X) @ [[1, 1, 0], [-1, 0, 1], [0, -1, -1]]


class RawMargins(CentroidMargins):
    """As XGBoost with the objective `binary:logitraw`."""

    decision_function = property()

    def predict_proba(self, X):
        margins = super().decision_function(X)
        return np.column_stack([1 - margins, margins])


OVO_STACK = StackingClassifier([("a", Centroids())], SVC(decision_function_shape="ovo"), cv=2)


@pytest.mark.filterwarnings("ignore:The (groups parameter|least populated class)")
@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (CalibratedClassifier(SVC(), method="sigmoid"), {}, ValueError, "method must be one of"),
        (tempered(SVC(), cv="prefit"), {}, ValueError, "FrozenEstimator"),
        (tempered(SVC(decision_function_shape="ovo")), {}, TypeError, "='ovr'"),
        (tempered(OVO_STACK), {}, TypeError, "='ovr'"),
        (tempered(HiddenPairs()), {}, TypeError, "pairs of classes"),
        (tempered(RawMargins()), {"y": Y == "cat"}, ValueError, r"outside \[0, 1\]"),
        (tempered(FrozenEstimator(LinearRegression().fit(X, NUMBERS))), {}, TypeError, "fit_calib"),
        (tempered(SVC()), {"y": np.arange(400) == 0}, ValueError, "two classes that it also"),
        (tempered(SVC(), cv=KFold()), {"groups": WEIGHTS}, ValueError, "rows of one group"),
        (tempered(SVC()), {"groups": WEIGHTS[1:]}, ValueError, "groups must have"),
        (tempered(LinearRegression()), {"y": NUMBERS}, TypeError, "needs scores"),
        (tempered(SVC()), {"sample_weight": -WEIGHTS}, ValueError, "sample_weight must"),
        (tempered(FrozenEstimator(SVC().fit(X, NUMBERS))), {}, ValueError, "y has 'cat'"),
    ],
)
def test_bad_input(model, options, error, message):
    with pytest.raises(error, match=message):
        model.fit(X, **{"y": Y} | options)


class FlooredNB(GaussianNB):
    def predict_proba(self, X):
        return np.maximum(super().predict_proba(X), 1e-12)

    def decision_function(self, X):
        return np.log(self.predict_proba(X))


def test_naive_bayes_far_tails_do_not_decide_the_temperature():
    x = np.column_stack([X, Y == "cat"])  # a feature that no other class has, but for one row
    x[np.argmax(Y == "dog"), -1] = 1
    assert GaussianNB().fit(x, Y).predict_log_proba(x).min() < -1e6
    # scikit-learn's own floor differs between its versions, so it gets ours.
    ours = tempered(GaussianNB()).fit(x, Y)
    peer = CalibratedClassifierCV(FlooredNB(), method="temperature", ensemble=False).fit(x, Y)
    assert_allclose(ours.predict_proba(x), peer.predict_proba(x), atol=1e-3)


def test_the_default_on_too_few_rows_to_choose_by_is_a_temperature():
    model = CalibratedClassifier(LinearSVC(), cv=2).fit(X[:18], Y[:18])
    assert model.calibrator_.blend == {"temperature": 1.0}
    expected = tempered(LinearSVC(), cv=2).fit(X[:18], Y[:18]).predict_proba(X)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("repeats", ["groups", "splits"])
def test_copies_of_a_row_do_not_make_a_small_sample_large(repeats):
    """Under 20 observations, the default is one temperature."""
    rows = np.arange(360) % 18
    if repeats == "groups":
        model = CalibratedClassifier(Centroids(), cv=2).fit(X[rows], Y[rows], groups=rows)
    else:
        splits = list(StratifiedKFold(2).split(X[:18], Y[:18])) * 20
        model = CalibratedClassifier(Centroids(), cv=splits).fit(X[:18], Y[:18])
    assert model.calibrator_.blend == {"temperature": 1.0}


def test_one_huge_wrong_margin_does_not_decide_the_temperature():
    frozen, x = FrozenEstimator(LogisticRegression().fit(X, Y)), X.copy()
    x[np.argmax(frozen.predict(X) != Y)] *= 1e6
    found, expected = (tempered(frozen).fit(rows, Y).predict_proba(X) for rows in (x, X))
    assert_allclose(found, expected, atol=0.03)


def test_the_saved_calibrator_knows_the_classes(tmp_path):
    model = CalibratedClassifier(GaussianNB()).fit(X, Y)
    tsmix.save_calibrator(tmp_path / "c.json", model.calibrator_)
    calibrate, logits = tsmix.serve.load(tmp_path / "c.json"), model.estimator_.predict_log_proba(X)
    found = calibrate(logits[:, ::-1], classes=["emu", "dog", "cat"])
    assert_allclose(reference.softmax(found)[:, ::-1], model.predict_proba(X), atol=1e-6)


@pytest.mark.skipif("sys.platform != 'linux'")
def test_it_imports_no_jax_and_predicts_after_a_fork(python):
    script = """
import multiprocessing, sys
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB
from tsmix.sklearn import CalibratedClassifier
X, y = load_iris(return_X_y=True)
model = CalibratedClassifier(GaussianNB()).fit(X, y)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert (pool.apply_async(model.predict_proba, [X]).get(60) == model.predict_proba(X)).all()
assert "jax" not in sys.modules
"""
    run = python("-c", script)
    assert run.returncode == 0, run.stderr


def test_the_page():
    names = run_page("scikit-learn")
    assert names["before"] > 2 and names["after"] < 0.5
    assert 2 < names["temperature"] < 20
