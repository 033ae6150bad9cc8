"""The samples that were seen: waiting in a queue per class, or out until their step's results count."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.order.learning import CLASS_NAMES, FAILED, MIXED, SOLVED, UNSEEN, Outcomes
from curriculum_sampler.order.results.id_queue import NO_IDS, IdQueue, ids_from_text, ids_to_text
from curriculum_sampler.support.files import Array

SEEN_CLASSES = (FAILED, MIXED, SOLVED)
_GONE = 4  # in place of a class: the sample is out with a later step by now, or is excluded


class Outing(NamedTuple):
    """The samples of one step."""

    step: int
    ids: Array
    classes: Array  # that each had. UNSEEN marks a first visit, which goes back to MIXED.

    def with_classes(self, where: Array, classes: Array | int) -> "Outing":
        changed = self.classes.copy()
        changed[where] = classes
        return self._replace(classes=changed)

    def judged(self, outcomes: Outcomes) -> "Outing":
        if not len(outcomes.ids):
            return self
        places = outcomes.ids.searchsorted(self.ids).clip(max=len(outcomes.ids) - 1)
        is_judged = (outcomes.ids[places] == self.ids) & (self.classes != _GONE)
        return self.with_classes(is_judged, outcomes.classes[places[is_judged]])


class Seen(NamedTuple):
    queues: Mapping[int, IdQueue]  # by class; never changed in place
    outings: tuple[Outing, ...] = ()  # the earliest first

    @classmethod
    def none(cls) -> "Seen":
        return cls(dict.fromkeys(SEEN_CLASSES, IdQueue()))

    @classmethod
    def decode(cls, saved: Mapping[str, Any], num_samples: int) -> "Seen":
        queues = {each: IdQueue.of(ids_from_text(saved[CLASS_NAMES[each]], num_samples)) for each in SEEN_CLASSES}
        outings = (
            Outing(step, ids_from_text(ids, num_samples), np.array(list(classes), np.uint8))
            for step, ids, classes in json.loads(saved["outings"])
        )
        return cls(queues, tuple(outings))

    def encode(self, num_samples: int) -> dict[str, Any]:
        queues = {CLASS_NAMES[each]: ids_to_text(queue.ids, num_samples) for each, queue in self.queues.items()}
        outings = [
            [outing.step, ids_to_text(outing.ids, num_samples), "".join(map(str, outing.classes.tolist()))]
            for outing in self.outings
        ]
        return {**queues, "outings": json.dumps(outings)}

    def sizes(self) -> list[int]:
        """Count each class's samples, those that wait and those that are out.

        UNSEEN counts the first visits that are out.
        """
        sizes = np.zeros(_GONE + 1, np.int64)
        for outing in self.outings:
            sizes += np.bincount(outing.classes, minlength=len(sizes))
        for each, queue in self.queues.items():
            sizes[each] += queue.size
        return list(sizes[:_GONE].tolist())

    def first_of(self, wanted_class: int, count: int) -> tuple[Array, "Seen"]:
        """Take the samples that have waited longest. The ones that are still out come last."""
        ids = NO_IDS
        queues = self.queues
        if wanted_class in queues:
            ids, rest = queues[wanted_class].split(count)
            queues = {**queues, wanted_class: rest}
        outings = list(self.outings)
        for number, outing in enumerate(outings):
            if len(ids) == count:
                break
            places = np.flatnonzero(outing.classes == wanted_class)[: count - len(ids)]
            ids = np.concatenate([ids, outing.ids[places]])
            outings[number] = outing.with_classes(places, _GONE)
        return ids, Seen(queues, tuple(outings))

    def with_outing(self, outing: Outing) -> "Seen":
        return self._replace(outings=(*self.outings, outing))

    def judged(self, outcomes: Outcomes) -> "Seen":
        """A sample that is out again by now takes its new class along."""
        return self._replace(outings=tuple(outing.judged(outcomes) for outing in self.outings))

    def back_from(self, last_step: int) -> "Seen":
        """Put the samples of the steps up to this one at the end of their classes."""
        queues = dict(self.queues)
        for outing in self.outings:
            if outing.step > last_step:
                break
            classes = np.where(outing.classes == UNSEEN, MIXED, outing.classes)
            for each in SEEN_CLASSES:
                queues[each] = queues[each].with_last(outing.ids[classes == each])
        return Seen(queues, tuple(outing for outing in self.outings if outing.step > last_step))

    def without(self, unwanted: Array) -> "Seen":
        """Take these out. Only a sample that waits takes a search."""
        outings = []
        for outing in self.outings:
            is_unwanted = np.isin(outing.ids, unwanted) & (outing.classes != _GONE)
            unwanted = np.setdiff1d(unwanted, outing.ids[is_unwanted], assume_unique=True)
            outings.append(outing.with_classes(is_unwanted, _GONE))
        queues = dict(self.queues)
        for each in SEEN_CLASSES:
            if len(unwanted):
                found, queues[each] = queues[each].without(unwanted)
                unwanted = np.setdiff1d(unwanted, found, assume_unique=True)
        return Seen(queues, tuple(outings))
