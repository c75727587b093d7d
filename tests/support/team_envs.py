"""PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Team(ParallelEnv):
    render_mode = None

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]


class Shifts(Team):
    """Agents on a timetable. Each sees the time, and earns its wage for each step that it works."""

    possible_agents = ("early", "steady", "late")

    def __init__(self, fault=None, render_mode=None):
        self.fault = fault
        self.shifts = dict(early=range(2), steady=range(5), late=range(3, 5))
        self.wages = dict(early=1.0, steady=10.0, late=100.0)
        self.observation_spaces = dict.fromkeys(self.possible_agents, spaces.Box(0, 9, (1,)))
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Box(0, 1, (1,)))

    def observe(self, agents):
        return {agent: np.float32([self.time]) for agent in agents}

    def state(self):
        return np.float32([-self.time, 7])

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = ["early", "steady"]
        return self.observe(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        if self.fault == "raises" and self.time == 4:
            raise OSError("the line is down")
        self.agents = [agent for agent, shift in self.shifts.items() if self.time in shift]
        everyone = {*actions, *self.agents}
        rewards = {agent: self.wages[agent] * (agent in actions) for agent in everyone}
        is_fired = self.time == 2 and self.fault != "vanishes"
        terminations = {agent: agent == "early" and is_fired for agent in everyone}
        truncations = dict.fromkeys(everyone, self.time == 5)
        infos = {agent: {"cost": 2.0} for agent in actions}
        return self.observe(everyone), rewards, terminations, truncations, infos


class Trades(Team):
    """Three agents with unequal spaces, each paid up to 1 for answering its own cue."""

    possible_agents = ("picker", "masked", "slider")

    def __init__(self):
        cue = spaces.Box(-1, 1, (2,), np.float64)
        self.observation_spaces = {
            "picker": spaces.Discrete(2, start=5),
            "masked": spaces.Dict(cue=spaces.Discrete(4), noise=spaces.Box(0, 1, (3,))),
            "slider": cue,
        }
        self.action_spaces = {
            "picker": spaces.Discrete(2, start=1),
            "masked": spaces.Discrete(4),
            "slider": spaces.Box(10, 14, (2,)),
        }

    def deal(self):
        random = self.random
        self.cues = {
            "picker": 5 + random.integers(2),
            "masked": {"cue": random.integers(4), "noise": random.random(3, "float32")},
            "slider": random.uniform(-1, 1, 2),
        }
        self.mask = np.ones(4, bool)
        self.mask[(self.cues["masked"]["cue"] + 1 + random.integers(3)) % 4] = False
        return self.cues, {"picker": {}, "masked": {"action_mask": self.mask}, "slider": {}}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.time = 0
        return self.deal()

    def step(self, actions):
        for agent, action in actions.items():
            assert self.action_spaces[agent].contains(action), (agent, action)
        assert self.mask[actions["masked"]]
        rewards = {
            "picker": float(actions["picker"] == self.cues["picker"] - 4),
            "masked": float(actions["masked"] == self.cues["masked"]["cue"]),
            "slider": 1 - abs(actions["slider"] - 12 - self.cues["slider"]).mean(),
        }
        self.time += 1
        truncations = dict.fromkeys(self.agents, self.time == 4)
        self.agents = [] if self.time == 4 else self.agents
        observations, infos = self.deal()
        return observations, rewards, dict.fromkeys(rewards, False), truncations, infos


class Twins(Team):
    """Both see nothing, and must choose differently, which they can do only by their seats."""

    possible_agents = (0, 1)
    observation_spaces = dict.fromkeys(possible_agents, spaces.Discrete(1))
    action_spaces = dict.fromkeys(possible_agents, spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        self.state = {}  # As in PettingZoo's own rock-paper-scissors, this hides the method.
        return {0: 0, 1: 0}, {}

    def step(self, actions):
        self.agents = []
        reward = float(actions[0] != actions[1])
        return {0: 0, 1: 0}, {0: reward, 1: reward}, {0: True, 1: True}, {}, {}


def parallel_env(**options):
    return Shifts(**options)


class Nim(AECEnv):
    """Players take one or two stones. Whoever takes the last wins 1, and the others lose 1.

    With `again`, taking two earns another turn. With `limit`, a game is cut after so many moves.
    """

    render_mode = None

    def __init__(self, players=2, stones=7, again=False, limit=99):
        self.possible_agents = [f"player_{seat}" for seat in range(players)]
        self.first_stones = stones
        self.again = again
        self.limit = limit

    def observation_space(self, agent):
        stones = spaces.Discrete(self.first_stones + 1)
        return spaces.Dict(observation=stones, action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": np.int8(self.stones > np.arange(2))}

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]
        self.stones = self.first_stones
        self.moves = 0

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        assert action < self.stones
        self.stones -= int(action) + 1
        self.moves += 1
        self._cumulative_rewards[mover] = 0
        if not self.stones:
            self.rewards = dict.fromkeys(self.agents, -1) | {mover: 1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        elif self.moves == self.limit:
            self.truncations = dict.fromkeys(self.agents, True)
        if not (self.again and action):
            self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
