import itertools

from tests.pairwise import covering


def test_every_two_values_meet_in_a_third_of_the_grid():
    rows = [*itertools.product("abcd", range(5), "xyzw")]
    kept = [rows[place] for place in covering(rows)]
    assert len(kept) <= len(rows) / 3
    for a, b in itertools.combinations(range(3), 2):
        assert {(row[a], row[b]) for row in kept} == {(row[a], row[b]) for row in rows}


def test_a_single_axis_stays_whole():
    assert covering([(1,), (2,), (3,)]) == {0, 1, 2}
