from collections import defaultdict
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.pool.clusters import NO_CLUSTERS
from curriculum_sampler.support import files

from support import make, metric

SIZE = 150
cut = st.integers(0, SIZE) | st.just(SIZE)


def groups(clusters):
    return [clusters.members(each).tolist() for each in range(len(clusters))], clusters.admitted.tolist()


@given(st.lists(st.tuples(cut, cut, cut), min_size=1, max_size=60), st.sampled_from([64, 2**21]))
def test_splitting_and_rebuilding_both_sort_the_samples_by_their_verdicts(course, piece):
    curriculum = make(dict.fromkeys("abc", metric(schedule="custom")), SIZE).cursor.curriculum
    orders, clusters = [each.index.ids.tolist() for each in curriculum.pool.filters], NO_CLUSTERS
    pools = [set.intersection(*(set(order[:cut]) for order, cut in zip(orders, cuts, strict=True))) for cuts in course]
    by_verdicts = defaultdict(list)
    for sample in sorted(set().union(*pools)):
        by_verdicts[tuple(sample not in pool for pool in pools)].append(sample)
    with mock.patch.object(files, "PIECE", piece):
        for cuts in course:
            clusters = curriculum.pool.grouping.refine(clusters, cuts)
        rebuilt = curriculum.pool.grouping.refine(curriculum.pool.grouping.rebuild(clusters.history), course[-1])
    right = [by_verdicts[key] for key in sorted(by_verdicts)], [not key[-1] for key in sorted(by_verdicts)]
    assert groups(clusters) == groups(rebuilt) == right
    assert rebuilt.history == clusters.history
