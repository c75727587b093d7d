import jax
import numpy as np
import pytest
import scipy.stats
from helpers import last_json, load, metrics, random_steps, run, train
from jitrl.algos import dppo

QUANTILES = np.random.default_rng(0).gamma(2, size=20).astype("float32")
ORDERED = np.sort(QUANTILES)
EDGES = scipy.stats.norm.ppf(np.arange(21) / 20)


@pytest.mark.parametrize(
    ("measure", "level", "expected"),
    [
        ("neutral", 0.5, ORDERED.mean()),
        ("cvar", 1.0, ORDERED.mean()),
        ("cvar", 0.25, ORDERED[:5].mean()),
        ("cvar", 0.075, (ORDERED[0] + 0.5 * ORDERED[1]) / 1.5),
        ("wang", 0.0, ORDERED.mean()),
        ("wang", 0.8, np.diff(scipy.stats.norm.cdf(EDGES + 0.8)) @ ORDERED),
        ("wang", -1.5, np.diff(scipy.stats.norm.cdf(EDGES - 1.5)) @ ORDERED),
        ("percentile", 0.12, np.quantile(ORDERED, 0.12, method="inverted_cdf")),
        ("percentile", 1.0, ORDERED[-1]),
    ],
)
def test_risk_measures(measure, level, expected):
    value = dppo.risk_value(measure, QUANTILES, np.array(level, "float32"))
    assert value == pytest.approx(expected, abs=1e-4)


def replacement_targets(lambda_, count=4):
    random = np.random.default_rng(3)
    steps = random_steps(random)
    quantiles = random.normal(size=(41, 3, count)).astype("float32")
    key = jax.random.PRNGKey(0)
    return steps, quantiles, dppo.sample_replacement_targets(steps, quantiles, 0.9, lambda_, key)


@pytest.mark.parametrize("lambda_", [0.0, 1.0])
def test_targets_are_one_step_at_lambda_0_and_whole_episodes_at_1(lambda_):
    steps, quantiles, targets = replacement_targets(lambda_)
    assert steps.terminated.any() and (steps.truncated & ~steps.terminated).any()
    for start, env in np.ndindex(40, 3):
        end = start
        while lambda_ and end < 39 and not steps.done[end, env]:
            end += 1
        rewards = steps.reward[start : end + 1, env]
        future = quantiles[end + 1, env] * ~steps.terminated[end, env]
        expected = rewards @ 0.9 ** np.arange(len(rewards)) + 0.9 ** len(rewards) * future
        np.testing.assert_allclose(targets[start, env], expected, atol=1e-5)


def test_a_share_lambda_of_the_samples_is_carried_on():
    steps, quantiles, targets = replacement_targets(0.7, count=200)
    carried = ((targets - steps.reward[..., None]) / 0.9)[:-1][~steps.done[:-1]]
    kept = np.isclose(carried, targets[1:][~steps.done[:-1]], atol=1e-5)
    replaced = np.isclose(carried, quantiles[1:-1][~steps.done[:-1]], atol=1e-5)
    assert (kept | replaced).all()
    assert kept.mean() == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("kappa", [0.0, 0.5])
def test_quantile_loss_and_its_gradient_equal_the_pairwise_sums(kappa):
    quantiles, samples = np.random.default_rng(4).normal(size=(2, 1, 6)).astype("float32")
    expected, slopes = 0.0, np.zeros(6)
    for i, j in np.ndindex(6, 6):
        error = samples[0, j] - quantiles[0, i]
        weight = abs((i + 0.5) / 6 - (error < 0)) / 36
        smooth = abs(error) < kappa
        expected += weight * (error**2 / (2 * kappa) if smooth else abs(error) - kappa / 2)
        slopes[i] -= weight * (error / kappa if smooth else np.sign(error))
    loss = jax.value_and_grad(lambda values: dppo.quantile_loss(values, samples, kappa)[0])
    value, gradient = loss(quantiles)
    assert value == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(gradient[0], slopes, atol=1e-6)


LEARNING = (
    "--env-backend jax --num-envs 32 --num-steps 16 --update-epochs 4 --hidden-sizes 32 "
    "--learning-rate 0.02 --num-quantiles 15 --total-timesteps 60000 --log-every-steps 5000"
)


def test_learns_the_tails_of_a_skewed_return():
    folder = train("dppo", f"{LEARNING} --env-id tiny_envs:Lottery --no-normalise-returns")
    flags, env, agent = load("dppo", folder)
    _, (quantiles,) = dppo.predict(flags, env, agent, np.zeros((1, 1)), np.zeros(1))
    np.testing.assert_allclose(quantiles[:10], 0, atol=0.3)  # up to the 0.63 quantile
    np.testing.assert_allclose(quantiles[12:], 10, atol=0.3)  # from the 0.83 quantile
    assert metrics(folder)[-1]["train/return_spread"] == pytest.approx(4.3, abs=0.4)


@pytest.mark.parametrize(("flags", "least", "most"), [("", 0.3, 0.7), ("--mean-coef 0", -0.1, 0.1)])
def test_an_outcome_too_rare_for_any_quantile_still_counts_in_the_value(flags, least, most):
    """It is worth 0.5, and each of the 15 true quantiles is 0."""
    task = """--env-id tiny_envs:Lottery --env-kwargs '{"chance": 0.01, "prize": 50}'"""
    flags, env, agent = load(
        "dppo", train("dppo", f"{LEARNING} {task} {flags} --no-normalise-returns")
    )
    _, quantiles = dppo.predict(flags, env, agent, np.zeros((1, 1)), np.zeros(1))
    assert least < quantiles.mean() < most


ROADS = f"{LEARNING} --env-id tiny_envs:TwoRoads --gae-lambda 0 --eval-episodes 40"


@pytest.mark.parametrize(("risk", "worst"), [("neutral", -4), ("cvar --risk-level 0.25", 1)])
def test_a_neutral_policy_gambles_and_cvar_does_not(risk, worst):
    folder = train("dppo", f"{ROADS} --risk-measure {risk}")
    assert metrics(folder)[-1]["eval/return_worst_tenth"] == worst


def test_one_policy_is_cautious_or_bold_at_the_level_it_is_given(capsys):
    folder = train("dppo", f"{ROADS} --risk-measure wang --risk-range -1.5 1.5")
    for level, returns in [(1.4, {1}), (-1.4, {-4, 8})]:
        assert run("dppo", f"--watch {folder} --risk-level {level}") == 0
        assert set(last_json(capsys)["eval_returns"]) == returns
    assert run("dppo", f"--watch {folder} --risk-level 2") == 2


@pytest.mark.parametrize(
    "flags",
    [
        "--risk-measure cvar --risk-level 0",
        "--risk-measure cvar --risk-level 1.1",
        "--risk-measure percentile --risk-range -0.5 0.5",
        "--risk-measure wang --risk-range 1 -1",
        "--risk-level 0.3",
    ],
)
def test_a_level_outside_its_range_is_refused(flags, capsys):
    assert run("dppo", f"{flags} --print-config") == 2
    assert "risk" in capsys.readouterr().err
