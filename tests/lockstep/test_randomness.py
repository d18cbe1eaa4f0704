from scipy import stats

from lockstep.core.randomness import bits, member_seed, uniform


def test_the_hash_is_splitmix64():
    """The first output of the reference generator from seed 0. Stored runs rely on it."""
    assert bits(0)[0] == 0xE220A8397B1DCDAF


def test_neighbouring_positions_are_independent_and_uniform():
    first, second = (uniform(seed, 1, range(20_000)) for seed in (0, 1))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert abs(stats.pearsonr(first, second).statistic) < 0.03
    assert abs(stats.pearsonr(first[1:], first[:-1]).statistic) < 0.03


def test_members_of_neighbouring_seeds_do_not_overlap():
    assert member_seed(7, 0) == 7
    assert len({member_seed(seed, k) for seed in range(10) for k in range(100)}) == 1000
