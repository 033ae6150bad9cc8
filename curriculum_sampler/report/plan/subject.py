"""The run that a plan describes."""

from typing import NamedTuple

from curriculum_sampler.plans.timetable import Timetable, Unit
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.report.plan.survey import over_true_steps, survey
from curriculum_sampler.stream.run import Run


class Subject(NamedTuple):
    run: Run  # which draws
    curriculum: Curriculum  # the run's, with its plan over true steps
    course: Timetable | None  # of a run with a clock

    @classmethod
    def of(cls, run: Run, steps: int, exact: bool) -> "Subject":
        if not run.curriculum.plan.has_clock:
            return cls(run, run.curriculum, None)
        course = survey(run.cursor, steps, must_draw=exact)
        return cls(run, over_true_steps(run.curriculum, course), course)

    @property
    def sizes(self) -> Timetable | None:
        """The course, where a `batch_schedule` makes steps differ."""
        return self.course if self.curriculum.plan.size_changes else None

    def part_of_full_size(self, first: int, last: int) -> float:
        """What these steps hold, over what they would hold without a `batch_schedule`."""
        if self.sizes is None:
            return 1
        unit: Unit = "samples" if self.run.budget is None else "tokens"
        held = self.sizes.reading_at(last + 1).amount(unit) - self.sizes.reading_at(first).amount(unit)
        full_size = self.run.cursor.position.batcher.rate(None, mean_length=1).amount(unit)
        return float(held / full_size / (last + 1 - first))
