"""scrapy_polite.Scheduler hands out only what can go, in Scrapy's order."""

from hypothesis import given
from hypothesis import strategies as st

from scrapy_polite._util.key_heap import KeyHeap


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.none() | st.integers(0, 3)), max_size=300))
def test_keys_come_out_by_their_latest_score(moves):
    """However keys are moved and removed, each comes out once, by score and then in turn."""
    heap, model = KeyHeap(), {}
    for key, score in moves:
        if score is None:
            heap.discard(key)
            model.pop(key, None)
        elif model.get(key) != score:
            heap.put(key, score)
            model.pop(key, None)
            model[key] = score
    assert list(heap.pop_up_to(3)) == sorted(model, key=model.get)
