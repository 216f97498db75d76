from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from mortise.compiler.schedule.layout import ArenaBuffer, InputBuffer
from mortise.compiler.schedule.memory import plan_memory
from mortise.compiler.sizes.evaluation import evaluate
from mortise.compiler.sizes.symbolic import Symbol

LENGTH = Symbol(0)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5000)), min_size=8, max_size=8),
    st.lists(st.lists(st.integers(0, 7), max_size=4), max_size=12),
    st.integers(1, 10_000),
)
def test_buffers_that_live_together_lie_apart_and_fit_at_every_size(sizes, uses, length):
    buffers = [ArenaBuffer(LENGTH * factor + rest) for factor, rest in sizes]
    launches = [[buffers[number] for number in numbers] for numbers in uses]
    plan = plan_memory(launches, 64)
    times = {x: [n for n, used in enumerate(launches) if x in used] for x in plan.slot_of}
    assert set(times) == {x for used in launches for x in used}
    for a, b in combinations(times, 2):
        if plan.slot_of[a] == plan.slot_of[b]:
            assert times[a][-1] < times[b][0] or times[b][-1] < times[a][0]
    for buffer, arena_slot in plan.slot_of.items():
        room, need = (
            evaluate(n, lambda _: length) for n in (plan.slot_bytes[arena_slot], buffer.nbytes)
        )
        assert room >= need
        assert room % 64 == 0


def test_a_chain_needs_two_arena_slots_however_long():
    chain = [InputBuffer(0), *(ArenaBuffer(1000) for _ in range(50))]
    assert plan_memory(list(pairwise(chain)), 64).slot_bytes == [1024, 1024]


def test_a_small_buffer_leaves_the_large_arena_slot_to_the_next():
    large, small, next_small, next_large = map(ArenaBuffer, (6400, 64, 64, 6400))
    assert sum(plan_memory([[small, large], [next_small, next_large]], 64).slot_bytes) == 6464
