"""Self-play: each seat's returns, the games' steps, and the scores of a match."""

import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import envpool
import jax
import jitrl
import numpy as np
import pytest
import team_envs
from games import best_reply_in_tic_tac_toe, kuhn_exploitability
from helpers import (
    ROOT,
    SMALL,
    arrays,
    checkpoints,
    edited,
    kwargs,
    last_json,
    metrics,
    play,
    read,
    run,
    summary,
    train,
)
from helpers import jitrl as command
from jitrl.algos import ppo_selfplay

GAMMA = 0.9
LAMBDA = 0.7


def random_games(players, length=60, envs=4):
    """Turns go to anyone. Games end in both ways, and a player may be out before the end."""
    random = np.random.default_rng(players)
    seats = random.integers(players, size=(length + 1, envs))
    terminated, truncated = np.zeros((2, length, envs, players), bool)
    valid = np.ones((length, envs), bool)
    for env in range(envs):
        is_out = np.zeros(players, bool)
        for now in range(length):
            if now and (terminated | truncated)[now - 1, env].all():
                valid[now, env] = False
                is_out[:] = False
                continue
            event = random.choice(["none", "end", "limit", "out"], p=[0.8, 0.08, 0.06, 0.06])
            is_out[-1] |= event == "out"
            terminated[now, env] = is_out | (event == "end")
            truncated[now, env] = ~is_out & (event == "limit")
            seats[now + 1, env] %= players - is_out.sum()
    rewards = random.normal(size=terminated.shape).astype("float32") * valid[..., None]
    info = dict(seat=seats[1:], rewards=rewards, terminated=terminated, truncated=truncated)
    observations = random.normal(size=(length + 1, envs, 5)).astype("float32")
    over = (terminated | truncated).all(axis=-1)
    steps = ppo_selfplay.TimeStep(
        observations[1:], rewards[..., 0], over, over, valid, over, {}, info=info
    )
    first = jax.tree.map(lambda array: array[0], steps)
    return first._replace(observation=observations[0], info=first.info | {"seat": seats[0]}), steps


def advantage_by_definition(info, seats, values, now):
    """Follow the mover to its next turn or to a cut, as in GAE over its own turns alone."""
    seat = seats[now]

    def value_at(time):
        return values[time][(seat - seats[time]) % values.shape[1]]

    reward = 0
    for later in range(now, len(seats) - 1):
        reward += GAMMA ** (later - now) * info["rewards"][later, seat]
        discount = GAMMA ** (later + 1 - now)
        if info["terminated"][later, seat]:
            return reward - value_at(now)
        delta = reward + discount * value_at(later + 1) - value_at(now)
        if info["truncated"][later, seat] or later + 2 == len(seats):
            return delta
        if seats[later + 1] == seat:
            following = advantage_by_definition(info, seats, values, later + 1)
            return delta + discount * LAMBDA * following


class Table:
    observation_shape = (5,)
    action_choices = np.array([2])
    actor_inputs = slice(None)
    continuous_size = 0
    grid_shape = None

    def __init__(self, players):
        self.players = players

    def zeros(self, batch):
        return np.zeros((*batch, 5), "float32")


def assert_right_advantages(module, players):
    settings = module.Settings(gamma=GAMMA, gae_lambda=LAMBDA, hidden_sizes=(4,))
    table = Table(players)
    agent = module.init_agent(settings, table, jax.random.PRNGKey(0))
    first, steps = random_games(players)
    actions = np.zeros((*steps.valid.shape, 1), int)
    make_batch = jax.jit(functools.partial(module.make_batch, settings, table))
    batch = make_batch(agent, first, actions, steps)
    advantages = np.reshape(batch.advantage, steps.valid.shape)
    assert np.array_equal(batch.valid, steps.valid.ravel())
    for env in range(steps.valid.shape[1]):
        seen = np.vstack([first.observation[env], steps.observation[:, env]])
        values = np.array(module.predict(settings, table, agent, seen)[1])
        seats = np.append(first.info["seat"][env], steps.info["seat"][:, env])
        info = {key: array[:, env] for key, array in steps.info.items()}
        for now in np.flatnonzero(steps.valid[:, env]):
            expected = advantage_by_definition(info, seats, values, now)
            assert advantages[now, env] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("players", [2, 3])
def test_each_seat_has_its_own_advantages(players):
    assert_right_advantages(ppo_selfplay, players)


BOOTSTRAP = "jnp.where(seats == mover[:, None], bootstrapped, returns)"
MISTAKES = {
    "one stream for all players": (
        'info["rewards"] + gamma * future',
        'info["rewards"] + gamma * rotate(future, 1 + 0 * mover)',
    ),
    "the other's value negated": (
        BOOTSTRAP,
        "jnp.where(seats == mover[:, None], bootstrapped, -bootstrapped[:, ::-1])",
    ),
    "a bootstrap from another's view": (BOOTSTRAP, "bootstrapped"),
    "no reward for the loser": (
        'info["rewards"] + gamma',
        'info["rewards"] * (seats == mover[:, None]) + gamma',
    ),
    "truncation as termination": ('info["truncated"], next_value', 'info["truncated"], 0'),
    "a rollout's end as the game's": ("step_back, values[-1]", "step_back, 0 * values[-1]"),
    "resets in the loss": ("valid=steps.valid,", "valid=jnp.ones_like(steps.valid),"),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_that_check_finds_the_usual_mistakes(mistake):
    module = edited("ppo_selfplay", mistake)
    with pytest.raises(AssertionError):
        assert_right_advantages(module, 2)


def open_games(arguments):
    flags = ppo_selfplay.seams().resolve_flags(arguments)
    return ppo_selfplay.make_env(flags, seed=0)


def test_envpool_s_rows_are_sorted_into_games_and_seats():
    """Seat 0 takes the top row of even games. In odd ones, seat 1 takes the middle row."""
    env = open_games(["--env-id", "TicTacToe-v1", "--num-envs", "64"])
    moves = np.tile([[0, 0], [3, 3], [1, 1], [4, 4], [2, 8], [0, 5]], 32)
    steps = play(env, moves[..., None])
    assert (steps.info["seat"][:4] == [[1], [0], [1], [0]]).all()
    assert (steps.info["rewards"][4, 0::2] == [1, -1]).all()
    assert (steps.info["rewards"][5, 1::2] == [-1, 1]).all()
    assert abs(steps.info["rewards"]).sum() == 2 * 64
    assert np.array_equal(steps.game_over[4], ~steps.valid[5])
    mine, theirs = steps.observation[2, 0].reshape(9, 2).T
    assert (np.flatnonzero(mine).tolist(), np.flatnonzero(theirs).tolist()) == ([3], [0, 1])
    assert np.array_equal(steps.action_mask[2, 0, 0], (mine + theirs) == 0)


def test_the_order_of_envpool_s_rows_does_not_matter():
    games = open_games(["--env-id", "SparrowMahjong-v1", "--num-envs", "5"])
    observation, info = games.envs.reset()
    rewards = np.arange(15.0)
    ends = np.arange(5) > 2
    expected = games.read(observation, rewards, ends, info)
    by_game = np.array([3, 0, 4, 1, 2])
    by_player = (3 * by_game[:, None] + np.arange(3)).ravel()
    shuffled = jax.tree.map(
        lambda rows: rows[by_game if len(rows) == 5 else by_player],
        (observation, rewards, ends, info),
    )
    np.testing.assert_equal(games.read(*shuffled), expected)


def test_the_losers_rewards_come_from_their_last_steps_and_a_turn_may_repeat():
    options = json.dumps(dict(players=3, stones=5, again=True))
    env = open_games(["--env-id", "team_envs:Nim", "--num-envs", "1", "--env-kwargs", options])
    steps = play(env, np.reshape([0, 1, 0, 0, 0], (5, 1, 1)))
    assert steps.info["seat"][:3, 0].tolist() == [1, 1, 2]
    assert steps.info["rewards"][3, 0].tolist() == [-1, -1, 1]
    assert steps.terminated[:, 0].tolist() == [0, 0, 0, 1, 0]
    assert steps.valid[:, 0].tolist() == [1, 1, 1, 1, 0]
    assert steps.action_mask[2, 0, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    "limit", [["--env-kwargs", '{"limit": 1}'], ["--train-max-episode-steps", "1"]]
)
def test_a_time_limit_truncates_every_seat_at_the_true_position(limit):
    env = open_games(["--env-id", "team_envs:Nim", "--num-envs", "1", *limit])
    last = jax.tree.map(lambda array: array[0, 0], play(env, np.ones((1, 1, 1), int)))
    assert last.truncated and last.info["truncated"].all()
    assert not last.terminated and not last.info["terminated"].any()
    assert last.info["seat"] == 1 and last.observation[2:10].argmax() == 5


def test_a_match_scores_every_seat_equally_often():
    """With one stone, whoever is first wins."""
    task = f"--env-id team_envs:Nim {kwargs(players=3, stones=1)}"
    train("ppo_selfplay", f"{task} --total-timesteps 16 --eval-episodes 12 --eval-num-envs 5")
    row = metrics("run")[-1]
    assert row["eval/return"] == pytest.approx(-1 / 3)
    rates = [row[f"eval/{name}_rate"] for name in ("win", "draw", "loss")]
    assert rates == pytest.approx([1 / 3, 0, 2 / 3])
    assert [row[f"eval/seat_{seat}/win_rate"] for seat in range(3)] == [1, 0, 0]


def test_the_random_player_has_the_known_odds_in_tic_tac_toe():
    """Between random players, the first wins 58.5% of games, and the second 28.8%."""
    flags = "--total-timesteps 0 --eval-sample --eval-episodes 6000 --eval-num-envs 500"
    train("ppo_selfplay", f"--env-id TicTacToe-v1 {flags}")
    row = metrics("run")[-1]
    assert row["eval/seat_0/win_rate"] == pytest.approx(0.585, abs=0.03)
    assert row["eval/seat_1/win_rate"] == pytest.approx(0.288, abs=0.03)
    assert row["eval/draw_rate"] == pytest.approx(0.127, abs=0.02)


def test_it_learns_nim_and_the_loaded_policy_takes_dicts():
    flags = "--env-id team_envs:Nim --total-timesteps 8000 --num-steps 8 --hidden-sizes 32"
    assert run("ppo_selfplay", f"{flags} --learning-rate 0.01 --run-dir run") == 0
    policy = jitrl.load_policy("run")
    env = team_envs.Nim()
    for agent, env.stones in [("player_0", 7), ("player_1", 5), ("player_0", 4), ("player_1", 2)]:
        assert policy({agent: env.observe(agent)})[agent] + 1 == env.stones % 3


def test_alone_it_is_the_same_run_and_resumes_and_loads():
    Path("alone").mkdir()
    Path("alone/jitrl.py").write_text("raise ImportError")
    Path("alone/game.py").write_bytes(ppo_selfplay.SCRIPT)
    flags = "--env-id ConnectFour-v1 --grid-channels 2 --total-timesteps 64"
    arguments = f"{SMALL['ppo_selfplay']} {flags} --run-dir lone".split()
    subprocess.run([sys.executable, "alone/game.py", *arguments], check=True)
    train("ppo_selfplay", flags)
    np.testing.assert_equal(arrays(checkpoints("lone")[-1]), arrays(checkpoints("run")[-1]))
    assert read("lone/result.json")["eval_returns"] == read("run/result.json")["eval_returns"]
    board = np.zeros((6, 7, 2), bool)
    assert jitrl.load_policy("lone")(board, action_mask=np.arange(7) == 5) == 5
    assert run("ppo_selfplay", "--resume lone --total-timesteps 128") == 0
    layout = read(ROOT / "tests/released/checkpoint_format_1.json")["ppo_selfplay"]
    stored = arrays(checkpoints("lone")[-1])
    assert {key: list(stored[key].shape) for key in layout} == layout


@pytest.mark.slow
@pytest.mark.parametrize(
    "game",
    [
        name
        for name, (module, *_) in envpool.registration.registry.specs.items()
        if module == "envpool.pgx" and not name.startswith(("Play2048", "Chinese", "Go1"))
    ],
)
def test_every_game_is_played_by_its_rules(game):
    """An illegal move would lose at once."""
    flags = "--total-timesteps 16 --eval-sample --eval-episodes 6 --eval-max-episode-steps 20"
    train("ppo_selfplay", f"--env-id {game} {flags}")
    assert metrics("run")[-1]["eval/length"] >= (2 if "Poker" in game or "Holdem" in game else 5)


@pytest.mark.slow
def test_it_learns_tic_tac_toe_and_beats_its_untrained_self(capsys):
    task = "--env-id TicTacToe-v1 --eval-episodes 240"
    assert run("ppo_selfplay", f"{task} --total-timesteps 0 --hidden-sizes 8 --run-dir weak") == 0
    assert run("ppo_selfplay", f"{task} --total-timesteps 600000 --run-dir strong") == 0
    assert best_reply_in_tic_tac_toe(jitrl.load_policy("weak"), seat=1) == 1
    assert best_reply_in_tic_tac_toe(jitrl.load_policy("strong"), seat=0) == 0

    assert run("ppo_selfplay", f"--watch weak --opponent {checkpoints('strong')[-1]}") == 0
    assert last_json(capsys)["eval/loss_rate"] > 0.7
    assert command("evaluate strong --opponent weak strong") == 0
    records = [read(path) for path in Path("strong/evaluations").glob("*.json")]
    scores = {each["changes"]["opponent"].split()[0]: each["metrics"] for each in records}
    assert scores["weak"]["eval/win_rate"] > 0.7 and scores["strong"]["eval/draw_rate"] > 0.5
    assert command("report strong") == 0


def test_a_match_is_filmed():
    train(
        "ppo_selfplay",
        "--env-id TicTacToe-v1 --total-timesteps 0 --capture-video --video-format gif",
    )
    assert list(Path("run/videos").glob("*.gif"))


def test_the_exploitability_of_known_kuhn_strategies():
    assert kuhn_exploitability(lambda card, history: 0.5) == pytest.approx(11 / 24)
    bets = {"": [0, 0, 0], "pb": [0, 1 / 3, 1], "p": [1 / 3, 0, 1], "b": [0, 1 / 3, 1]}
    assert kuhn_exploitability(lambda card, history: bets[history][card]) == pytest.approx(0)


@pytest.mark.slow
def test_it_runs_in_a_grid():
    grid = f"--algorithms ppo_selfplay --env-ids KuhnPoker-v1 --seeds 1 {SMALL['ppo_selfplay']}"
    assert command(f"run {grid} --total-timesteps 64 --out grid") == 0
    assert [row["finished"] for row in summary()] == ["1"]


@pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the export extra")
@pytest.mark.parametrize("task", ["ConnectFour-v1 --grid-channels 2", "team_envs:Nim"])
def test_it_exports(task):
    """The command checks the graph against the policy."""
    train("ppo_selfplay", f"--env-id {task} --total-timesteps 64")
    assert command("export run") == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id CartPole-v1", "Use ppo.py"),
        ("--env-id team_envs:Twins", "Use ppo.py"),
        ("--env-id TicTacToe-v1 --frame-stack 2", "--frame-stack"),
        ("--env-id TicTacToe-v1 --no-action-masks", "--action-masks"),
        ("--env-id TicTacToe-v1 --action-repeat 2", "--action-repeat"),
        ("--env-id TicTacToe-v1 --train-max-episode-steps 3", "ignores a limit"),
        ("--env-id TicTacToe-v1 --opponent run", "--watch"),
        ("--watch run --opponent nowhere", "neither"),
        ("--watch run --opponent poker", "does not fit"),
    ],
)
def test_mistakes_are_named(flags, words, capsys):
    if "--watch" in flags:
        train("ppo_selfplay", "--env-id TicTacToe-v1 --total-timesteps 0")
        train("ppo_selfplay", "--env-id KuhnPoker-v1 --total-timesteps 0", "poker")
    assert run("ppo_selfplay", flags) == 2
    assert words in capsys.readouterr().err
