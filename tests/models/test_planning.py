"""The planning models against dynamic programmes and brute force, written without the engine."""

from functools import cache
from itertools import pairwise, product
from math import dist, prod

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from gricean.inference import Choice, ModelError
from gricean.models.planning import bandit, conventions, goal_inference, muddy_children
from gricean.models.planning.conventions import Game, Trial
from scipy.special import betaln, softmax

ROWS = ["....", ".#..", ".#.."]
GOALS = {"tea": (2, 3), "$5 or $6": (0, 3), "_home": (2, 0)}
GRID = goal_inference.Grid(ROWS, GOALS)
PATH = [(1, 0), (0, 1), (0, 1), (1, 2)]


def compute_reference_goal_posterior(beta, change, horizon):
    shifts = list(product([-1, 0, 1], repeat=2))
    free = {(i, j) for i, row in enumerate(ROWS) for j, mark in enumerate(row) if mark != "#"}

    def get_successors(position):
        return [x if (x := (position[0] + i, position[1] + j)) in free else position for i, j in shifts]

    @cache
    def compute_policy_and_value(position, goal, remaining_steps):
        future = [
            0
            if remaining_steps == 1 or x == goal
            else compute_policy_and_value(x, goal, remaining_steps - 1)[1]
            for x in get_successors(position)
        ]
        action_values = np.array(future) - [max(1, dist(shift, (0, 0))) for shift in shifts]
        return softmax(beta * action_values), softmax(beta * action_values) @ action_values

    weights = dict.fromkeys(GOALS, 0.0)
    for goals in product(GOALS, repeat=len(PATH) - 1):
        steps = [
            compute_policy_and_value(source, GOALS[goal], horizon)[0]
            @ [x == destination for x in get_successors(source)]
            for goal, (source, destination) in zip(goals, pairwise(PATH), strict=True)
        ]
        weights[goals[-1]] += prod(steps) * prod(
            (1 - change) * (a == b) + change / 3 for a, b in pairwise(goals)
        )
    return np.array(list(weights.values())) / sum(weights.values())


@pytest.mark.parametrize("change", [0.0, 0.3])
def test_goal_inference(change):
    belief = goal_inference.observer(PATH, GRID, 1.5, change, horizon=6)
    assert [belief.prob(goal) for goal in GOALS] == pytest.approx(
        compute_reference_goal_posterior(1.5, change, 6), abs=1e-12
    )


@pytest.mark.slow
def test_goal_inference_has_a_gradient():
    gradient = jax.grad(lambda beta: goal_inference.observer(PATH, GRID, beta, horizon=3).prob("tea"))(1.5)
    below, above = (compute_reference_goal_posterior(1.5 + step, 0, 3)[0] for step in (-1e-5, 1e-5))
    assert gradient == pytest.approx((above - below) / 2e-5, abs=1e-8)


def test_invalid_grids_and_paths_raise():
    with pytest.raises(ValueError, match="same length"):
        goal_inference.Grid(["..", "."], {})
    for position in [(1, 1), (-1, 0), (0, 4)]:
        with pytest.raises(ValueError, match="in a wall or off"):
            goal_inference.observer([(0, 0), position], GRID, horizon=2)
    with pytest.raises(ModelError):
        goal_inference.observer([(0, 0), (0, 2)], GRID, horizon=2)


def test_plot_shows_the_posteriors_and_escapes_labels():
    figure = goal_inference.plot(PATH, GRID, beta=1.5, horizon=6)
    figure.canvas.draw()
    plt.close(figure)
    curves = np.array([line.get_ydata() for line in figure.axes[1].lines])
    assert curves[:, 0] == pytest.approx([1 / 3] * 3)
    assert curves[:, -1] == pytest.approx(compute_reference_goal_posterior(1.5, 0, 6))
    assert [text.get_text() for text in figure.axes[1].get_legend().texts] == ["tea", r"\$5 or \$6", "_home"]


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("alpha", [None, 2.0])
def test_bandit(alpha, kind):
    reward_probs, priors = np.array([[0.0, 0.5, 0.9], [0.3, 0.5, 0.6]]), np.array([[2, 1, 2], [1, 1, 3]])

    @cache
    def compute_policy_and_value(pulls, *counts):
        """`counts` has the wins and losses of each arm."""
        action_values = np.zeros(2)
        for arm, probability in enumerate(reward_probs):
            weights = priors[arm] * probability ** counts[2 * arm] * (1 - probability) ** counts[2 * arm + 1]
            p = weights @ probability / weights.sum()
            after = counts + np.eye(4, dtype=int)[2 * arm : 2 * arm + 2]
            won, lost = (compute_policy_and_value(pulls - 1, *x)[1] if pulls > 1 else 0 for x in after)
            action_values[arm] = p * (1 + won) + (1 - p) * lost
        policy = np.eye(2)[action_values.argmax()] if alpha is None else softmax(alpha * action_values)
        return policy, policy @ action_values

    beliefs = {
        arm: Choice(kind(reward_probs[i].tolist()), priors[i]) for i, arm in enumerate(["wild", "tame"])
    }
    policy, value = compute_policy_and_value(5, 0, 0, 0, 0)
    assert bandit.agent(beliefs, 5, alpha).prob("wild") == pytest.approx(policy[0], abs=1e-10)
    assert bandit.value(beliefs, 5, alpha).mean == pytest.approx(value, abs=1e-10)


def test_bandit_with_deterministic_arms():
    assert bandit.value({"sure": Choice([1.0]), "dud": Choice([0.0])}, 3).mean == pytest.approx(3)


@pytest.mark.parametrize("world", [(0, 1, 0, 0), (1, 0, 1, 0), (1, 1, 0, 1), (1, 1, 1, 1)])
def test_muddy_children(world):
    def find_certain_children(actual, worlds):
        return [i for i in range(4) if (*actual[:i], 1 - actual[i], *actual[i + 1 :]) not in worlds]

    worlds, rounds = [x for x in product([0, 1], repeat=4) if any(x)], []
    for _ in range(sum(world)):
        weights = {x: 0.3 ** sum(x) * 0.7 ** (4 - sum(x)) for x in worlds}
        ground = muddy_children.common_ground(4, rounds, 0.3)
        for x, weight in weights.items():
            assert ground.prob(x) == pytest.approx(weight / sum(weights.values()), abs=1e-12)
        rounds.append(
            [i for i in range(4) if muddy_children.certain(muddy_children.belief(i, world, rounds, 0.3))]
        )
        assert rounds[-1] == find_certain_children(world, worlds)
        worlds = [x for x in worlds if find_certain_children(x, worlds) == rounds[-1]]
    # With k muddy children, k − 1 rounds are silent, and then just those children know.
    assert rounds == [[]] * (sum(world) - 1) + [np.flatnonzero(world).tolist()]
    assert muddy_children.common_ground(4, rounds, 0.3).prob(world) == pytest.approx(1)


GAME = Game(words=3, alpha=1.5, memory=0.7, noise=0.1, concentration=0.5)


def compute_reference_agents(partner, trials, game=GAME):
    """The speaker's and the listener's tables, over (word, object), with Θ integrated as a beta function."""
    names = list({partner, *(trial.partner for trial in trials)})
    total, utilities = 0.0, np.zeros((2, game.words, 2))
    for meanings in product([0, 1], repeat=len(names) * game.words):
        meanings = np.reshape(meanings, (len(names), game.words))
        literal = (1 - game.noise) * np.eye(2)[meanings] + game.noise / 2
        likelihoods_by_role = {"listener": literal, "speaker": softmax(game.alpha * np.log(literal), 1)}
        weight = np.exp(betaln(*(game.concentration + np.eye(2)[meanings].sum(0).T)).sum())
        for t, (name, role, word, referent) in enumerate(trials, 1):
            weight *= (
                likelihoods_by_role[role][names.index(name), word, referent]
                ** game.memory
                ** (len(trials) - t)
            )
        total += weight
        utilities += weight * np.log([table[names.index(partner)] for table in likelihoods_by_role.values()])
    return softmax(game.alpha * utilities[0] / total, 0), softmax(game.alpha * utilities[1] / total, 1)


@pytest.mark.parametrize("partner", ["Ann", "Bo", "a stranger"])
def test_conventions(partner):
    trials = [Trial("Ann", "listener", 2, 0), Trial("Bo", "speaker", 1, 1), Trial("Ann", "speaker", 0, 1)]
    speaker_probs, listener_probs = compute_reference_agents(partner, trials)
    assert conventions.speaker(1, partner, trials, GAME).probs == pytest.approx(
        speaker_probs[:, 1], abs=1e-12
    )
    assert conventions.listener(2, partner, trials, GAME).probs == pytest.approx(listener_probs[2], abs=1e-12)


def test_dyad_accuracy_matches_brute_force_and_increases():
    game, targets = GAME._replace(words=2), [0, 1, 1]
    expected = np.zeros(3)
    for history in product(product([0, 1], repeat=2), repeat=3):
        histories, probability = ([], []), 1.0
        for t, (target, (word, picked)) in enumerate(zip(targets, history, strict=True)):
            speakers, listeners = histories[t % 2], histories[1 - t % 2]
            probability *= compute_reference_agents(0, speakers, game)[0][word, target]
            probability *= compute_reference_agents(0, listeners, game)[1][word, picked]
            speakers.append(Trial(0, "listener", word, picked))
            listeners.append(Trial(0, "speaker", word, target))
        expected += probability * (np.array(history)[:, 1] == targets)
    played = conventions.dyad(targets, game)
    assert [played.marginal(t).prob(True) for t in range(3)] == pytest.approx(expected, abs=1e-12)
    # After a first failure each adopts what the other did, so the second trial is at chance too.
    assert expected[:2] == pytest.approx([0.5, 0.5]) and expected[2] > 0.55


def test_an_unknown_role_is_refused():
    with pytest.raises(ValueError, match="'speaker' or 'listener'"):
        conventions.lexicon_of("Ann", [Trial("Ann", "hearer", 0, 0)])
