"""Properties of sampling and of the division into tasks."""

from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from din_cocoa.inputs import splits
from din_cocoa.inputs.records import Record


@given(st.integers(1, 4), st.integers(0, 99))
def test_non_uniform_task_omits_one_domain_but_never_the_only_one(domain_count, seed):
    records = [Record(None, label, str(d)) for label in range(4) for d in range(domain_count)]
    expected_count = max(1, domain_count - 1)
    for part in splits.split_records_by_task(records, [[0, 2], [1, 3]], False, seed):
        assert len({record.domain for record in part}) == expected_count == len(part) / 2


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from("ab"))), st.integers(1, 3), st.integers()
)
def test_sample_is_capped_in_each_group_and_grows_with_the_limit(groups, limit, seed):
    records = [Record(Path(f"{index}.png"), *group) for index, group in enumerate(groups)]
    indices = splits.sample_indices(records, limit, seed=seed)
    expected = {group: min(limit, count) for group, count in Counter(groups).items()}
    assert Counter(groups[index] for index in indices) == expected
    assert set(indices) <= set(splits.sample_indices(records, limit + 1, seed=seed))
