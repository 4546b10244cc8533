import pytest

from ringvox.errors import ConfigError
from ringvox.training.loading import TrainingSampler, split_batch
from ringvox.training.schedule import Schedule


def draws(seed=0, epoch=0, rank=0, ranks=1):
    sampler = TrainingSampler(frames=6, epoch_size=12, seed=seed, rank=rank, ranks=ranks)
    sampler.set_epoch(epoch)
    return list(sampler)


def test_ranks_together_draw_what_a_single_device_does():
    assert sorted(index for index, _ in draws()) == sorted([*range(6)] * 2)
    assert [draws(rank=rank, ranks=3) for rank in range(3)] == [draws()[n::3] for n in range(3)]


def test_augmentation_seeds_differ_by_draw_epoch_and_seed():
    assert len({seed for _, seed in draws() + draws(epoch=1) + draws(seed=1)}) == 36


@pytest.mark.parametrize(
    ("ranks", "limit", "expected"),
    [(1, None, (16, 1)), (1, 5, (4, 4)), (4, 2, (2, 2)), (8, 4, (2, 1))],
)
def test_accumulation_keeps_the_total_batch_size(ranks, limit, expected):
    assert split_batch(16, ranks, limit) == expected


def test_a_batch_size_that_the_ranks_do_not_divide_is_refused_with_a_suggestion():
    with pytest.raises(ConfigError, match="batch_size 18"):
        split_batch(16, 3, None)


@pytest.mark.parametrize(
    ("steps", "starts"),
    [(100, {0: "a", 10: "b", 60: "c"}), (3, {0: "a", 1: "b", 2: "c"}), (1, {0: "c"})],
)
def test_stages_divide_the_steps_by_their_fractions(steps, starts):
    schedule = Schedule({"a": 0.1, "b": 0.5, "c": 0.4}, steps, warmup=0.1)
    first_steps = {schedule.stage_at(step): step for step in reversed(range(steps))}
    assert first_steps == {name: step for step, name in starts.items()}


def test_each_stage_warms_up_and_decays():
    schedule = Schedule({"a": 0.5, "b": 0.5}, 200, warmup=0.1)
    rates = [schedule.rate_factor(step) for step in range(200)]
    assert rates[:100] == rates[100:]
    assert (rates[0], rates[10], rates[55]) == pytest.approx((1 / 11, 1, 0.5))
    assert 0 < rates[99] < 0.001


def test_frames_of_two_kinds_get_batches_of_their_own_on_any_number_of_ranks():
    kinds = [index % 5 == 0 for index in range(103)]
    whole = list(TrainingSampler(103, 104, 0, 0, 1, kinds=kinds, batch_size=8))
    assert {index for index, _ in whole} == set(range(103))
    counts = [sum(kinds[index] for index, _ in whole[n : n + 8]) for n in range(0, 104, 8)]
    assert sum(0 < count < 8 for count in counts) <= 1 and counts != sorted(counts)
    assert list(TrainingSampler(103, 104, 0, 1, 4, (0, 16), kinds, 8)) == whole[17::4]
