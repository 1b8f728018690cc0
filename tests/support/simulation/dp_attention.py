"""Gives some of a scenario's workers DP attention, and checks that their ranks run each step together."""

from dataclasses import replace
from random import Random

from twostroke.deploy.simulator.attention_group import AttentionGroup
from twostroke.engine.data_parallel.agreement import size_of_step
from twostroke.engine.scheduler.output import SchedulerOutput

from .oracle import Violation
from .scenario import Scenario


def with_dp_attention(scenario: Scenario, random: Random) -> Scenario:
    """Divides one or two workers into attention ranks, and drops others so that the run stays as cheap.

    Only a harsh run may have fewer than two workers of each role.
    """
    kept = ("-0",) if scenario.severity == "harsh" else ("-0", "-1")
    sizes = random.choice([(2, 1), (1, 2), (1, 2), (2, 2), (3, 1), (1, 4), (2, 3)])
    size_of_host, specs = dict(zip(("prefill-0", "decode-0"), sizes, strict=True)), []
    for spec in scenario.workers:
        if spec.host.endswith(kept):
            specs += spec.divided(size_of_host.get(spec.host, 1))
    return replace(scenario, workers=specs)


class CheckedGroup(AttentionGroup):
    """An `AttentionGroup` whose steps take as long as their slowest rank's part."""

    step_ends_at = 0.0  # of the latest step that all ranks have entered

    def run_step(self, rank: int, step: SchedulerOutput, delay_s: float, end_after) -> None:
        """Calls `end_after` with the step's duration, once all ranks have entered it."""

        def run(parts: list[tuple[SchedulerOutput, float]]) -> None:
            sizes = [size_of_step(each) for each, _ in parts]
            if step.rank_sizes != sizes:
                raise Violation(f"rank {rank} expects the sizes {step.rank_sizes}, but the ranks run {sizes}")
            if not any(each.spans or each.images for each, _ in parts):
                raise Violation("all attention ranks run an idle step")
            self._world.stats.effects["idle steps" if not step.spans else "steps in lock-step"] += 1
            end_after(duration_s := max(each_s for _, each_s in parts))
            self.step_ends_at = self._world.now + duration_s

        self.enter_step(rank, (step, delay_s), run)
