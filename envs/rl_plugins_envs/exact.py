"""Exact values on a road map, from the Bellman equations:

V(s) = Σₐ π(a|s)·Q(s, a)        Q(s, a) = −minutes(s, a) + γ·V(destination(s, a))
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph, linalg

from rl_plugins_envs.road_map import RoadMap


def solve_values(road_map: RoadMap, policy: ArrayLike | None, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return V[city] and Q[city, action] of `policy`, or of the optimal policy if it is None."""
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, not {gamma!r}")
    if policy is not None:
        values = _evaluate_policy(road_map, _validate_policy(road_map, policy), gamma)
    elif gamma == 1:
        values = 0.0 - road_map.quickest
    else:
        values = _run_policy_iteration(road_map, gamma)
    return values, _compute_action_values(road_map, values, gamma)


def _compute_action_values(road_map: RoadMap, values: np.ndarray, gamma: float) -> np.ndarray:
    return gamma * values[road_map.destination] - road_map.minutes


def _run_policy_iteration(road_map: RoadMap, gamma: float) -> np.ndarray:
    """Return the optimal V[city] for the discount factor `gamma`."""
    cities, actions = map(np.arange, road_map.minutes.shape)
    greedy_actions = road_map.quickest_action
    while True:
        values = _evaluate_policy(road_map, (actions == greedy_actions[:, None]).astype(float), gamma)
        q = _compute_action_values(road_map, values, gamma)
        # Without the tolerance, rounding errors could alternate between two equally good actions forever.
        is_improved = q.max(axis=1) > q[cities, greedy_actions] + 1e-12 * np.abs(values).max()
        if not is_improved.any():
            return values
        greedy_actions = np.where(is_improved, q.argmax(axis=1), greedy_actions)


def _evaluate_policy(road_map: RoadMap, policy: np.ndarray, gamma: float) -> np.ndarray:
    """Solve (I − γP)·V = r. With γ = 1, V is −∞ for a city from which the episode may never end."""
    city_count = len(policy)
    city, action = policy.nonzero()
    transitions = sparse.csr_matrix(
        (policy[city, action], (city, road_map.destination[city, action])), (city_count, city_count)
    )
    values = np.zeros(city_count)
    if gamma == 1:
        cannot_reach_goal = ~_find_cities_reaching(transitions, np.array([road_map.goal]))
        values[_find_cities_reaching(transitions, cannot_reach_goal.nonzero()[0])] = -np.inf
    is_unknown = np.isfinite(values)
    is_unknown[road_map.goal] = False
    if is_unknown.any():
        system = (
            sparse.identity(is_unknown.sum(), format="csr") - gamma * transitions[is_unknown][:, is_unknown]
        )
        rewards = -(policy * road_map.minutes).sum(axis=1)[is_unknown]
        values[is_unknown] = _solve_linear_system(system, rewards, is_stochastic=len(city) > city_count)
    return values


def _solve_linear_system(system: sparse.csr_matrix, rewards: np.ndarray, is_stochastic: bool) -> np.ndarray:
    # LU factors are dense if a random walk reaches every city in a few steps, and GMRES then converges fast.
    if is_stochastic and len(rewards) > 1000:
        values, _ = linalg.gmres(system, rewards, rtol=1e-14, restart=60, maxiter=3)
        if np.abs(system @ values - rewards).max() <= 1e-14 * np.abs(values).max():
            return values
    return linalg.spsolve(system.tocsc(), rewards)


def _find_cities_reaching(transitions: sparse.csr_matrix, targets: np.ndarray) -> np.ndarray:
    """Return a mask of the cities from which `transitions` has a path to one of `targets`."""
    return np.isfinite(csgraph.dijkstra(transitions.T, indices=targets, min_only=True, unweighted=True))


def _validate_policy(road_map: RoadMap, policy: ArrayLike) -> np.ndarray:
    """Return `policy` as a [city, action] array whose rows sum to exactly 1."""
    table = np.array(policy, dtype=float)
    if table.shape != road_map.minutes.shape:
        raise ValueError(
            f"policy must hold [city, action] probabilities of shape {road_map.minutes.shape}, "
            f"not {table.shape}"
        )
    # No action is taken at the goal, so its row is not validated.
    table[road_map.goal] = np.arange(table.shape[1]) == 0
    totals = table.sum(axis=1, keepdims=True)
    is_valid = (table >= 0).all(axis=1) & (np.abs(totals[:, 0] - 1) <= 1e-5)
    if not is_valid.all():
        city = is_valid.argmin()
        raise ValueError(
            f"the policy's probabilities in {road_map.cities[city]!r} are {table[city].tolist()}: "
            "they must not be negative and must sum to 1"
        )
    return table / totals
