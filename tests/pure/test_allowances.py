from scrapy_polite.hints import Rate
from scrapy_polite.policy import allowances


def test_an_allowance_has_a_fixed_size():
    """A large limit is remembered in as few batches as a small one."""
    spent = ()
    for n in range(5000):
        spent = allowances.spend([Rate(10**6, 1000.0)], spent, n / 2)
    assert len(spent[0].spent) <= allowances.BATCHES + 2
    assert 2000 <= spent[0].used(2500) <= 2070
