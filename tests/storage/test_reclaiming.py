"""When a node asks its disk for space back. Each such request rewrites the upper tables."""

from kvstore.storage.reclaiming import ReclaimSchedule

MIB = 1 << 20


def due_at(freed):
    schedule = ReclaimSchedule()
    return [at for at, size in enumerate(freed) if schedule.is_due(size)]


def test_a_run_of_deletes_of_any_length_is_reclaimed_once_when_it_has_ended():
    for length in (2, 200):
        assert due_at([MIB, MIB // 2] * length + [0, 0]) == [2 * length]


def test_a_trickle_does_not_put_off_what_a_burst_has_freed():
    assert due_at([30 * MIB, 1000, 1000]) == [1]


def test_little_is_not_worth_a_rewrite_until_it_adds_up():
    assert due_at([MIB // 2, 0, 0, MIB // 2, 0]) == [4]


def test_a_full_disk_does_not_wait_for_the_deletes_to_end():
    assert ReclaimSchedule().is_due(MIB, is_urgent=True)
