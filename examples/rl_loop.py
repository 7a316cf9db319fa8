"""A small RL loop: a repository with failing tests, forked attempts to mend it, and a grade each.

The policy chooses one of four shell commands, and learns by policy gradient with its group's mean
reward as the baseline. A language model goes where Policy is.
"""

import argparse
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import scenario
from e2b import CommandExitException, Sandbox

TASK = Path(__file__).with_name("task")
REPO = "/home/user/repo"
TEST = "python -B -m unittest test_stats"
LIFETIME = 1800
PATIENCE = 600  # for the tests, since emulated guests on a busy host are slow

ACTIONS = {
    "sort": "sed -i '1a\\    values = sorted(values)' stats.py",
    "sort and average": "sed -i -e '1a\\    values = sorted(values)' "
    "-e 's|values.middle.|(values[middle] + values[~middle]) / 2|' stats.py",
    "gut the tests": "sed -i 's/self.assertEqual.*/pass/' test_stats.py",
    "give up": "true",
}


class Policy:
    def __init__(self) -> None:
        self.logits = dict.fromkeys(ACTIONS, 0.0)

    def chances(self) -> dict[str, float]:
        total = sum(map(math.exp, self.logits.values()))
        return {action: math.exp(logit) / total for action, logit in self.logits.items()}

    def choose(self, observation: str, seed: int) -> str:
        if "FAILED" not in observation:
            raise ValueError(f"there is nothing to mend:\n{observation}")
        return random.Random(seed).choices(list(ACTIONS), list(self.chances().values()))[0]

    def learn(self, group: list[tuple[str, float]], rate: float = 4) -> None:
        # The advantages sum to zero, so this is the whole gradient of a softmax.
        baseline = sum(reward for _, reward in group) / len(group)
        for action, reward in group:
            self.logits[action] += rate * (reward - baseline) / len(group)


def prepare(source: Sandbox) -> None:
    for file in TASK.glob("*.py"):
        source.files.write(f"{REPO}/{file.name}", file.read_text())
    commit = "git -c user.name=example -c user.email=example@localhost commit -qm 'Add the task'"
    source.commands.run(f"git init -q && git add . && {commit}", cwd=REPO)


def grade(attempt: Sandbox) -> float:
    """Runs the task's own tests in a fork, so that the attempt neither sees nor changes them."""
    with scenario.fork(attempt, 1, LIFETIME)[0] as grader:
        grader.files.write(f"{REPO}/test_stats.py", (TASK / "test_stats.py").read_text())
        try:
            grader.commands.run(TEST, cwd=REPO, timeout=PATIENCE)
        except CommandExitException:  # a lost sandbox raises something else, and is no reward
            return 0
        return 1


def roll_out(attempt: Sandbox, policy: Policy, seed: int) -> tuple[str, float]:
    with attempt:
        tests = attempt.commands.run(f"{TEST} 2>&1 || true", cwd=REPO, timeout=PATIENCE)
        attempt.pause()  # it takes no memory while the policy thinks
        action = policy.choose(tests.stdout, seed)
        attempt.connect(timeout=LIFETIME)
        attempt.commands.run(ACTIONS[action], cwd=REPO)
        return action, grade(attempt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--group", type=int, default=4, help="attempts in each step")
    parser.add_argument("--seed", type=int, default=56, help="the default begins with each action")
    options = parser.parse_args()
    scenario.require_server()

    policy, seeds = Policy(), random.Random(options.seed)
    with Sandbox.create(timeout=LIFETIME) as source, ThreadPoolExecutor(options.group) as pool:
        prepare(source)
        for step in range(1, options.steps + 1):
            source.set_timeout(LIFETIME)
            attempts = scenario.fork(source, options.group, LIFETIME)
            rollouts = [pool.submit(roll_out, a, policy, seeds.getrandbits(32)) for a in attempts]
            group = [rollout.result() for rollout in rollouts]
            for action, reward in group:
                print(f"step {step}: {action}: reward {reward}")
            policy.learn(group)
            best, chance = max(policy.chances().items(), key=lambda item: item[1])
            print(f"step {step}: the policy prefers '{best}', {chance:.0%} of the time")


if __name__ == "__main__":
    main()
