"""The policy of a PettingZoo run, which takes and returns dicts by agent."""

import contextlib
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any

from gymnasium import spaces
from jax import Array

from ..errors import UsageError, require
from ..plugins.actions import mask_key_in
from .playing import NoLegalAction, Policy
from .stepping import Stepper


class SeatStepper(Stepper):
    """Steps the shared policy with one agent's own observations, masks and actions."""

    def __init__(self, module: ModuleType, shared: Any, seat: int) -> None:
        super().__init__(module, shared)
        self.seat = seat

    def step(
        self, agent: Any, frame: Any, mask: Array | None, vectors: Any, key: Array | None = None
    ) -> tuple[Array, Array | None]:
        team = self.mapping.team
        frame = team.share_frame(self.seat, frame)
        size = len(self.mapping.split(frame).vector)
        mask = team.share_mask(self.seat, mask, size)
        action, vectors = super().step(agent, frame, mask, vectors, key)
        return team.own_action(self.seat, action), vectors


class TeamPolicy(Policy):
    """Call it with the observations of any of its agents, and with their infos if those have masks.

    An agent whose mask allows nothing, as when it has just left, gets no action.
    """

    def __init__(self, module: ModuleType, mapping: Any, agent: Any, trained_steps: int) -> None:
        super().__init__(module, mapping, agent, trained_steps)
        team = mapping.team
        self.flags = team.flags
        self.policies: dict[Any, Policy] = {}
        for seat, (name, member) in enumerate(zip(team.names, team.members, strict=True)):
            stepper = SeatStepper(module, mapping, seat)
            self.policies[name] = Policy(module, member, self.agent, trained_steps, stepper)
        policies = self.policies.items()
        self.observation_space = spaces.Dict(
            [(name, each.observation_space) for name, each in policies]
        )
        self.action_space = spaces.Dict([(name, each.action_space) for name, each in policies])

    @property
    def call(self) -> str:
        infos = ", infos" if any(each.needs_mask for each in self.policies.values()) else ""
        if self.memory_size:
            return f"actions, memory = policy.step(observations, memory{infos})"
        return f"actions = policy(observations{infos})"

    def policy_of(self, name: Hashable) -> Policy:
        """Return one agent's policy, which takes its own observation and gives its own action."""
        require(name in self.policies, f"{name!r} is not one of the agents {list(self.policies)}.")
        policy = self.policies[name]
        policy.weights = self.weights
        policy.random = self.random
        return policy

    def encode(self, observations: Any, actions: Any) -> Any:
        raise UsageError("Only a policy of one agent can encode observations and actions.")

    def mask_of(self, name: Hashable, infos: Any) -> Any:
        if not self.policies[name].needs_mask:
            return None
        info = infos.get(name) if isinstance(infos, Mapping) else None
        key = mask_key_in(info) if isinstance(info, Mapping) else None
        require(key, f"This policy needs the mask in infos[{name!r}]. Call {self.call}.")
        return infos[name][key]

    def step(
        self, observations: Any, memory: Any, infos: Any = None, *, sample: bool = False
    ) -> tuple[Any, Any]:
        """Return the actions, and the memory of each agent. `memory` is None at a game's start."""
        is_by_agent = isinstance(observations, Mapping) and isinstance(memory or {}, Mapping)
        require(is_by_agent, f"This policy takes dicts by agent, such as {list(self.policies)}.")
        actions = {}
        memories = dict(memory or {})
        for name, observation in observations.items():
            if name == "common" and name not in self.policies:  # PettingZoo allows that key.
                continue
            policy = self.policy_of(name)
            inputs = (observation, memories.get(name), self.mask_of(name, infos))
            with contextlib.suppress(NoLegalAction):
                actions[name], memories[name] = policy.step(*inputs, sample=sample)
        return actions, memories if self.memory_size else None

    def __call__(self, observations: Any, infos: Any = None, *, sample: bool = False) -> Any:
        """Choose each agent's most likely action, or with `sample` a drawn one."""
        return super().__call__(observations, infos, sample=sample)
