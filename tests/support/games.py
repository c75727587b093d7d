"""Exact opponents for three games, written from their rules.

    python tests/support/games.py RUN...

prints how a run on TicTacToe-v1, ConnectFour-v1 or KuhnPoker-v1 does against them.
"""

import functools
import itertools
import sys

import jitrl
import numpy as np


@functools.cache
def lines(height, width, length):
    """List the cells of every row, column and diagonal of this length."""
    found = []
    for y, x, (down, right) in itertools.product(
        range(height), range(width), [(0, 1), (1, 0), (1, 1), (1, -1)]
    ):
        cells = [(y + index * down, x + index * right) for index in range(length)]
        if all(0 <= y < height and 0 <= x < width for y, x in cells):
            found.append([y * width + x for y, x in cells])
    return np.array(found)


def has_line(stones, length):
    return stones.ravel()[lines(*stones.shape, length)].all(axis=1).any()


def best_reply_in_tic_tac_toe(policy, seat):
    """Search every line of play against a policy. Return the opponent's best result: 1, 0 or -1."""

    def value(mine, theirs, is_policy):
        """Of a position, for the opponent. `mine` are the stones of the one to move."""
        if has_line(theirs, 3):
            return 1 if is_policy else -1
        free = ~(mine | theirs).ravel()
        if not free.any():
            return 0
        seen = np.stack([mine, theirs], axis=-1)
        moves = [policy(seen, action_mask=free)] if is_policy else np.flatnonzero(free)
        boards = [mine | (np.arange(9) == move).reshape(3, 3) for move in moves]
        return max(value(theirs, board, not is_policy) for board in boards)

    empty = np.zeros((3, 3), bool)
    return value(empty, empty, is_policy=seat == 0)


def drop(mine, theirs, column):
    stones = mine.copy()
    stones[np.flatnonzero(~(mine | theirs)[:, column])[-1], column] = True
    return stones


def open_columns(mine, theirs):
    return np.flatnonzero(~(mine | theirs)[0])


def minimax_values(mine, theirs, depth):
    """Value each open column of Connect Four. A position that is undecided is worth 0."""
    values = {}
    for column in open_columns(mine, theirs):
        after = drop(mine, theirs, column)
        if has_line(after, 4):
            values[column] = 1
        else:
            replies = minimax_values(theirs, after, depth - 1) if depth > 1 else {}
            values[column] = -max(replies.values(), default=0)
    return values


def play_minimax(policy, seat, depth, random):
    """Play one game of Connect Four, and return the policy's result. Minimax draws among equals."""
    mine, theirs = np.zeros((2, 6, 7), bool)
    for move in range(42):
        is_policy = move % 2 == seat
        if is_policy:
            column = policy(np.stack([mine, theirs], axis=-1), action_mask=~(mine | theirs)[0])
        else:
            values = minimax_values(mine, theirs, depth)
            column = random.choice(
                [each for each in values if values[each] == max(values.values())]
            )
        mine, theirs = theirs, drop(mine, theirs, column)
        if has_line(theirs, 4):
            return 1 if is_policy else -1
    return 0


def kuhn_value(cards, history, bet_chance):
    """Compute the first player's expected gain. A history has p for a pass, and b for a bet."""
    winner = 1 if cards[0] > cards[1] else -1
    endings = {"pp": winner, "bb": 2 * winner, "pbb": 2 * winner, "bp": 1, "pbp": -1}
    if history in endings:
        return endings[history]
    chance = bet_chance(cards[len(history) % 2], history)
    after_bet, after_pass = (kuhn_value(cards, history + move, bet_chance) for move in "bp")
    return chance * after_bet + (1 - chance) * after_pass


def kuhn_exploitability(bet_chance):
    """Average over both seats what the best of all pure replies gains from a strategy."""
    gains = []
    for sign, histories in [(1, ["", "pb"]), (-1, ["p", "b"])]:
        situations = list(itertools.product(range(3), histories))
        values = []
        for bets in itertools.product([0, 1], repeat=len(situations)):
            reply = dict(zip(situations, bets, strict=True))

            def both(card, history, reply=reply):
                return reply.get((card, history), bet_chance(card, history))

            deals = itertools.permutations(range(3), 2)
            values.append(sign * np.mean([kuhn_value(cards, "", both) for cards in deals]))
        gains.append(max(values))
    return np.mean(gains)


def kuhn_strategy(policy):
    """Read a policy's exact chances. In envpool, a player sees its card and both stakes."""

    @functools.cache
    def bet_chance(card, history):
        seen = np.zeros((1, 7), "float32")
        seen[0, [card, 3, 6 if history.endswith("b") else 5]] = 1
        choices, _ = policy.module.predict(policy.flags, policy.mapping, policy.agent, seen)
        return float(np.exp(choices.log_probabilities[0, 0, 0]))  # Action 0 bets or calls.

    return bet_chance


def judge(policy):
    if policy.flags.env_id == "KuhnPoker-v1":
        return f"exploitability {kuhn_exploitability(kuhn_strategy(policy)):.3f}"
    if policy.flags.env_id == "TicTacToe-v1":
        can_lose = [best_reply_in_tic_tac_toe(policy, seat) > 0 for seat in (0, 1)]
        return f"can be beaten as the first and as the second player: {can_lose}"
    random = np.random.default_rng(0)
    results = np.array([play_minimax(policy, game % 2, 2, random) for game in range(400)])
    rates = f"wins {np.mean(results > 0):.1%} and loses {np.mean(results < 0):.1%}"
    return f"against a minimax of depth 2, {rates}"


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        print(f"{folder}: {judge(jitrl.load_policy(folder))}")
