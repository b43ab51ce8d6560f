"""Random runs find nothing in the product, and do find each fault that is planted in it."""

from inspect import getmodule

import pytest

from tests.simulation import planted
from tests.simulation import planted_defaults as defaults
from tests.simulation import planted_shortcuts as shortcuts
from tests.simulation import planted_snapshots as snapshots
from tests.simulation import planted_tables as tables
from tests.simulation import planted_transactions as transactions
from tests.simulation.random_run import RandomRun

SEEDS_TO_CATCH = 300


@pytest.mark.parametrize("seed", range(40))
def test_a_random_run_keeps_every_guarantee(seed):
    outcome = RandomRun(seed).run()
    assert not outcome.violations, f"see it with: python -m tests.simulation --replay {seed}"
    assert outcome.writes_acknowledged


@pytest.mark.parametrize("seed", range(10))
def test_a_run_of_tables_alone_keeps_every_guarantee(seed):
    assert not RandomRun(seed, only_tables=True).run().violations


def test_a_seed_replays_exactly():
    first, again, other = RandomRun(6), RandomRun(6), RandomRun(8)
    assert first.run() == again.run() != other.run()
    assert repr(first.history.ops) == repr(again.history.ops)


LOST = ("lost", "stale")
NONLINEAR = ("nonlinear", "mistagged", "diverged")
ALONE = {"size": 1, "replicas": 1}
THREE = {"size": 3, "replicas": 3}
FIVE = {"size": 5, "replicas": 3}
PURGING = {"tombstone_grace_s": 0, "request_timeout_s": 0.3}
WATCHED = THREE | {"watched": True, "change_retention_s": 3600}
PATIENT = THREE | {"request_timeout_s": 2}
TRANSACTING = PATIENT | {"transacting": True, "idempotency_window_s": 3600}
TORN = ("unserializable", "nonlinear", "lost")
TABLES = PATIENT | {"only_tables": True, "tables": False}
BUSY_TABLES = PATIENT | {"only_tables": True}
MISINDEXED = (*TORN, "misindexed")
SIX_QUIET = TABLES | {"size": 6}
MISSING = ("lost", "gap", "unsteady")
LEVEL_2 = {"held": True}  # Where reads pass open proposals by, and so need rules of their own.
DUELS = ["duel", "crash_between_rounds"]

# Each with the faults that provoke it, the settings that it needs, and how it is reported.
PLANTED = {
    planted.acknowledge_before_the_sync: (["heal_all"], THREE, "undurable"),
    planted.skip_the_stamp_round: (["clock_jump", "blackout"], {"size": 2, "replicas": 3}, LOST),
    planted.reuse_an_actor_id: (["dot_lost_at_a_restart"], FIVE, "lost"),
    planted.count_a_stand_ins_absent: (["partition"], FIVE, "dishonest"),
    planted.purge_on_a_timer: (["power_loss", "partition", "heal_all"], THREE | PURGING, "stale"),
    planted.serve_any_epoch: (
        ["hold_back_gossip", "hold_back_healing", "join", "leave"],
        THREE,
        (*LOST, "nonlinear"),
    ),
    planted.ask_only_the_old_owners: (["join", "leave", "hold_back_healing"], THREE, (*LOST, "undurable")),
    planted.ask_no_one_in_place_of_the_late: (["freeze"], THREE, "unavailable"),
    planted.ignore_promises: (DUELS, THREE, "forked"),
    planted.adopt_no_accepted_value: (["duel", "forget_votes"], THREE, "forked"),
    planted.vote_before_the_sync: (["slow_disks", "forget_votes"], THREE, "forked"),
    planted.take_half_for_a_majority: ([*DUELS, "partition"], {"size": 4}, "forked"),
    planted.let_copies_and_zones_fall: (["swap_members"], THREE, "weakened: copies"),
    planted.let_a_write_quorum_be_removed: (["remove_two"], FIVE, "weakened: a whole"),
    planted.wipe_at_each_new_plan: (
        ["swap_members"] * 3 + ["disaster"],
        {"size": 4, "replicas": 1},
        "destroyed",
    ),
    planted.lower_a_numbered_quorum: (["remove"], THREE, "undurable"),
    planted.ignore_a_removal: (["remove"], FIVE, "zombie"),
    planted.send_large_messages_whole: (["join_over_a_slow_link"], THREE, "stuck"),
    planted.trust_the_own_clock: (["clock_jump"], THREE, (*LOST, "nonlinear")),
    planted.guess_the_time: (["restart_with_a_wrong_clock"], THREE, (*LOST, "nonlinear")),
    planted.let_a_stamp_lift_every_key: (["sloppy_after_a_wrong_clock"], FIVE, "misordered"),
    planted.keep_hints_past_the_barrier: (["hint_after_purge"], FIVE | PURGING, "stale"),
    planted.vouch_for_damaged_data: (["damage_beside_a_stale_owner"], THREE, LOST),
    planted.mend_from_one_owner: (["damage_beside_a_stale_owner"], THREE, LOST),
    planted.mend_before_running_writes_end: (["damage_under_a_write"], FIVE | {"request_timeout_s": 2}, LOST),
    planted.trust_an_unsynced_recount: (["disk_error_after_a_recount"], THREE, "miscounted"),
    planted.keep_ghosts: (["damage_after_purge"], THREE | PURGING, "stale"),
    planted.keep_ghostly_hints: (["damage_after_purge"], THREE | PURGING, "stale"),
    planted.stamp_results_by_the_clock: (["proposers_duel"], THREE, NONLINEAR),
    planted.refuse_without_settling: (["write_seen_by_one"], THREE, NONLINEAR),
    planted.compute_again_after_an_accept: (["proposers_duel"], THREE, NONLINEAR),
    planted.adopt_no_proposal: (["proposers_duel"], THREE, NONLINEAR),
    planted.read_without_writing_back: (["write_seen_by_one"], THREE, NONLINEAR),
    planted.read_what_is_not_synced: (["read_before_the_sync"], THREE, NONLINEAR),
    planted.share_a_read_that_has_begun: (["read_behind_a_slow_read"], THREE, NONLINEAR),
    planted.accept_despite_a_promise: (["proposers_duel"], THREE, NONLINEAR),
    planted.forget_promises_at_a_restart: (["promise_before_a_restart"], THREE, NONLINEAR),
    planted.drop_the_ballot_at_the_commit: (["proposal_left_behind"], THREE, NONLINEAR),
    planted.run_an_operation_elsewhere_too: (["owner_stalls_with_an_operation"], THREE, NONLINEAR),
    planted.create_below_the_watermark: (["create_after_a_purge"], THREE | PURGING, NONLINEAR),
    planted.acknowledge_below_the_watermark: (["overwrite_below_the_watermark"], FIVE, NONLINEAR),
    planted.read_quickly_below_the_watermark: (["overwrite_below_the_watermark"], FIVE | LEVEL_2, NONLINEAR),
    planted.purge_under_a_proposal: (["touch_left_over_a_purge"], FIVE | PURGING | LEVEL_2, NONLINEAR),
    planted.let_a_doubting_owner_vote: (["increment_lost_to_damage"], THREE, NONLINEAR),
    planted.keep_ghostly_proposals: (["damage_after_a_dropped_proposal"], THREE | PURGING, NONLINEAR),
    planted.count_ballots_across_epochs: (
        ["create_across_a_move"],
        {"size": 3, "replicas": 1},
        NONLINEAR,
    ),
    planted.leave_an_expiry_unsettled: (["expiry_by_wrong_clocks"], {"size": 1}, NONLINEAR),
    planted.list_as_the_replies_came: (["heal_all"], THREE, ("unsorted", "listing: a key appears twice")),
    planted.list_past_a_reply_that_was_cut_short: (["listing_beside_a_stale_owner"], THREE, "listing: lost"),
    planted.skip_the_key_at_a_page_boundary: (["heal_all"], THREE, "listing: lost"),
    planted.trust_one_owners_index: (["listing_beside_a_stale_owner"], THREE, "listing"),
    planted.send_an_event_without_writing_back: (["event_from_one_owner"], WATCHED, "backward"),
    planted.give_out_an_unsynced_log: (["log_lost_with_the_power"], WATCHED, ("gap", "expired")),
    planted.pass_over_a_silent_log: (["logs_out_of_reach"], WATCHED, "gap"),
    planted.resume_past_a_trimmed_log: (["heal_all"], WATCHED | {"change_retention_s": 1}, "gap"),
    planted.count_a_lost_log_again: (["logs_trimmed_in_turn"], WATCHED, "gap"),
    planted.count_on_successors_that_never_came: (
        ["logs_gone_with_their_owners"],
        WATCHED | {"tombstone_grace_s": 86_400},
        "gap",
    ),
    planted.take_over_an_old_copy_in_silence: (
        ["successor_with_an_old_copy"],
        WATCHED | {"tombstone_grace_s": 86_400},
        "gap",
    ),
    planted.resume_past_a_purge_by_former_owners: (
        ["delete_purged_by_former_owners"],
        WATCHED | PURGING,
        "gap",
    ),
    planted.resume_into_a_running_batch: (["resume_into_a_running_batch"], WATCHED, "backward"),
    planted.tell_of_an_unsettled_expiry: (["expiry_under_a_touch"], WATCHED | LEVEL_2, "backward"),
    planted.release_by_the_own_clock: (["expiry_beside_a_wrong_clock"], THREE, LOST),
    defaults.accept_before_the_sync: (["accept_lost_with_the_power"], THREE, NONLINEAR),
    defaults.transfer_without_the_watermark: (["create_on_new_members"], ALONE | PURGING, NONLINEAR),
    defaults.create_twice_in_one_proposal: (["creations_in_one_proposal"], THREE, NONLINEAR),
    defaults.purge_on_the_first_confirmation: (
        ["touch_accepted_during_a_purge"],
        FIVE | PURGING | LEVEL_2,
        NONLINEAR,
    ),
    defaults.write_back_below_the_watermark: (["overwrite_below_the_watermark"], FIVE | LEVEL_2, NONLINEAR),
    defaults.accept_over_an_unseen_write: (["overwrite_below_the_watermark"], FIVE, NONLINEAR),
    defaults.adopt_over_an_unseen_write: (["overwrite_below_the_watermark"], FIVE, NONLINEAR),
    defaults.propose_without_gaps: (["overwrite_below_the_watermark"], FIVE, NONLINEAR),
    defaults.stamp_an_attempt_past_its_limit: (["request_waits_in_a_frozen_node"], THREE, NONLINEAR),
    defaults.stamp_an_attempt_below_the_one_before: (["request_waits_in_a_frozen_node"], THREE, NONLINEAR),
    defaults.cancel_no_earlier_attempt: (["attempt_left_on_its_coordinator"], THREE, "stale"),
    defaults.cover_no_spare_dot: (["value_replaced_before_its_second_dot"], FIVE, "stale"),
    defaults.put_the_spare_dot_above_the_first: (["value_replaced_before_its_second_dot"], FIVE, "stale"),
    defaults.trust_the_time_after_a_suspend: (["deadline_after_a_suspend"], THREE, NONLINEAR),
    defaults.object_to_no_history: (["directory_from_the_past"], THREE, ("unmended", "nonlinear")),
    defaults.take_a_copy_for_the_original: (["directory_from_the_past"], THREE, NONLINEAR),
    defaults.vote_beside_an_unconfirmed_member: (["past_directory_starts_alone"], THREE, NONLINEAR),
    defaults.count_an_answer_from_the_past: (["past_directory_is_exposed_by_a_read"], THREE, NONLINEAR),
    defaults.vote_from_a_past_directory: (["directory_from_the_past"], THREE, NONLINEAR),
    defaults.take_over_no_promises: (["promise_from_the_past"], THREE, NONLINEAR),
    defaults.take_over_no_vote: (["vote_from_the_past"], THREE, "forked"),
    defaults.deliver_hints_while_abstaining: (["hint_from_the_past"], THREE | PURGING, NONLINEAR),
    defaults.keep_hints_from_the_past: (["hint_from_the_past"], THREE | PURGING, NONLINEAR),
    transactions.validate_no_locked_key: (["overwrite_before_the_last_lock"], PATIENT, TORN),
    transactions.validate_no_key_that_is_only_read: (["overwrite_before_the_last_lock"], PATIENT, TORN),
    transactions.validate_no_refusal: (["keys_that_take_turns"], PATIENT, TORN),
    transactions.validate_despite_another_lock: (["write_skew"], PATIENT, TORN),
    transactions.take_every_absence_for_the_same: (["keys_that_take_turns"], PATIENT, TORN),
    transactions.validate_an_expired_value: (["condition_that_expires"], PATIENT, TORN),
    transactions.read_under_a_lock: (["commit_left_unresolved"], PATIENT, TORN),
    transactions.watch_under_a_lock: (["commit_left_unresolved"], PATIENT, TORN),
    transactions.list_the_ring_under_a_lock: (["commit_left_unresolved"], PATIENT, TORN),
    transactions.leave_locks_out_of_the_index: (["commit_left_unresolved"], PATIENT, TORN),
    transactions.change_under_a_lock: (["commit_left_unresolved"], PATIENT, TORN),
    transactions.lock_over_a_lock: (["heal_all"], TRANSACTING, TORN),
    transactions.begin_the_ledger_after_the_locks: (["holder_that_stalls"], PATIENT, TORN),
    transactions.give_all_attempts_one_name: (["lock_that_comes_late"], PATIENT, TORN),
    transactions.ask_for_a_lock_again: (["lock_that_comes_late"], PATIENT, TORN),
    transactions.remove_a_lock_without_aborting: (["holder_that_stalls"], PATIENT, TORN),
    transactions.take_an_unknown_commit_for_an_abort: (["commit_without_an_answer"], PATIENT, TORN),
    transactions.take_a_finished_ledger_for_an_aborted_one: (["commit_without_an_answer"], PATIENT, TORN),
    transactions.finish_with_a_lock_left: (["commit_left_unresolved"], PATIENT, TORN),
    transactions.begin_the_window_at_the_commit: (
        ["commit_left_unresolved"],
        PATIENT | {"idempotency_window_s": 1},
        TORN,
    ),
    transactions.commit_for_any_attempt: (["repeat_beside_a_stalled_request"], PATIENT, (*TORN, "twice")),
    transactions.begin_over_a_decided_ledger: (["heal_all"], TRANSACTING, "twice"),
    transactions.sweep_nothing: (["commit_left_unresolved"], PATIENT, "stuck"),
    transactions.purge_a_lock: (["lock_under_a_purge"], THREE | PURGING, TORN),
    transactions.purge_an_ended_lock: (["lock_after_half_a_purge"], THREE | PURGING, TORN),
    transactions.lock_below_the_watermark: (["lock_after_half_a_purge"], THREE | PURGING, TORN),
    transactions.lock_with_the_dot_of_an_ended_lock: (["heal_all"], TRANSACTING, TORN),
    transactions.forget_an_ended_lock_in_a_proposal: (["queue_behind_a_kept_lock"], PATIENT, TORN),
    transactions.put_an_unseen_overwrite_under_a_lock: (["lock_above_an_unseen_overwrite"], PATIENT, TORN),
    transactions.drop_a_lock_at_a_write_with_a_context: (["sibling_under_a_lock"], ALONE, TORN),
    transactions.keep_ghostly_locks: (["lock_from_the_past"], THREE | PURGING, TORN),
    tables.keep_no_receipt: (["heal_all"], BUSY_TABLES, TORN),
    tables.keep_no_receipt_past_a_delete: (["repeat_after_a_delete"], TABLES, TORN),
    tables.note_no_refusal_of_a_repeat: (["first_attempt_after_its_repeat"], TABLES, TORN),
    tables.take_a_forgotten_call_for_a_new_one: (["repeat_after_a_delete"], TABLES, TORN),
    tables.keep_definitions_for_later: (["heal_all"], BUSY_TABLES, "zombie"),
    tables.give_a_name_the_same_id: (["heal_all"], BUSY_TABLES, "zombie"),
    tables.scan_under_a_lock: (["items_left_locked"], TABLES, TORN),
    tables.scan_what_one_owner_has: (["item_restored_at_one_owner"], TABLES, TORN),
    tables.scan_what_is_not_synced: (["scan_before_the_sync"], TABLES, TORN),
    tables.read_past_an_open_change: (["change_committed_at_one_owner"], TABLES, TORN),
    tables.commit_before_the_rows: (["writer_dies_between_its_steps"], TABLES, MISINDEXED),
    tables.commit_a_transaction_without_rows: (["heal_all"], BUSY_TABLES, MISINDEXED),
    tables.commit_a_lock_that_has_ended: (["write_stalls_in_its_lock"], TABLES, MISINDEXED),
    tables.judge_a_row_under_a_lock: (["write_stalls_in_its_lock"], TABLES, MISINDEXED),
    tables.use_a_rows_key_again: (["index_key_comes_back"], TABLES, MISINDEXED),
    tables.trust_the_rows: (["writer_dies_between_its_steps"], TABLES, MISINDEXED),
    tables.build_at_once: (["write_unaware_of_a_new_index"], TABLES, MISINDEXED),
    tables.confirm_no_definition: (["write_unaware_of_a_new_index"], TABLES, MISINDEXED),
    tables.write_under_an_older_layout: (["write_unaware_of_a_new_index"], TABLES, MISINDEXED),
    tables.show_an_item_that_lacks_its_row: (["write_unaware_of_a_new_index"], TABLES, MISINDEXED),
    tables.answer_for_an_item_that_lacks_its_row: (["write_unaware_of_a_new_index"], TABLES, MISINDEXED),
    tables.query_an_index_that_is_being_built: (["heal_all"], BUSY_TABLES, MISINDEXED),
    snapshots.cut_without_a_pause: (["cut_that_comes_late"], SIX_QUIET, "gap"),
    snapshots.count_a_pause_that_has_ended: (["cut_that_comes_after_the_pause"], SIX_QUIET, "gap"),
    snapshots.count_a_later_checkpoint: (["cut_that_comes_again"], SIX_QUIET, "gap"),
    snapshots.snapshot_a_minority: (["snapshot_at_a_lone_owner"], TABLES, MISSING),
    snapshots.cut_in_any_epoch: (["snapshot_overtaken_by_a_move"], TABLES | {"replicas": 1}, MISSING),
    snapshots.cut_damaged_data: (["snapshot_beside_damage"], TABLES, MISSING),
    snapshots.let_the_new_owners_keep_it: (["snapshot_during_a_move"], TABLES | {"replicas": 1}, MISSING),
    snapshots.merge_no_drafts: (["snapshot_beside_a_stale_owner"], TABLES, MISSING),
    snapshots.merge_past_a_failure: (["keeper_that_cannot_merge"], TABLES, MISSING),
    snapshots.merge_without_the_index: (["snapshot_beside_a_stale_owner"], TABLES, MISSING),
    snapshots.show_a_proposal: (["snapshot_of_open_changes"], TABLES, "phantom"),
    snapshots.show_every_locks_write: (["snapshot_of_open_changes"], TABLES, ("phantom", "torn")),
    snapshots.show_no_locks_write: (["snapshot_of_open_changes"], SIX_QUIET, ("lost", "torn")),
    snapshots.judge_its_deadlines_by_today: (["deadline_after_a_snapshot"], TABLES, "unsteady"),
    shortcuts.read_past_a_proposal: (["accepted_but_not_committed"], THREE, NONLINEAR),
    shortcuts.watch_past_a_proposal: (["proposal_left_open"], PATIENT | FIVE, TORN),
    shortcuts.list_the_ring_past_a_proposal: (["proposal_left_open"], PATIENT | FIVE, TORN),
    shortcuts.leave_proposals_out_of_the_index: (["proposal_left_open"], PATIENT | FIVE, TORN),
    shortcuts.validate_past_a_proposal: (["proposal_before_the_last_lock"], PATIENT, TORN),
    shortcuts.purge_a_proposal: (["proposal_under_a_purge"], FIVE | PURGING, TORN),
    shortcuts.sweep_no_proposal: (["proposal_left_open"], PATIENT | FIVE, "stuck"),
    shortcuts.hand_over_without_the_first_try: (["first_tries_collide"], THREE, NONLINEAR),
    shortcuts.take_a_first_try_for_undone: (["first_tries_collide"], THREE, NONLINEAR),
    shortcuts.replace_a_rivals_origin: (["proposers_duel"], THREE, NONLINEAR),
    shortcuts.resolve_where_there_is_no_lock: (["lock_that_its_owners_lack"], PATIENT, TORN),
    shortcuts.cut_with_open_proposals: (["snapshot_of_late_commits"], TABLES, MISSING),
    shortcuts.answer_at_once_during_a_snapshot: (["snapshot_of_late_commits"], TABLES, MISSING),
}


@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
@pytest.mark.slow
def test_a_planted_fault_is_reported(monkeypatch, plant):
    provoked_by, settings, kinds = PLANTED[plant]
    plant(monkeypatch)
    runs = (
        (seed, RandomRun(seed, provoked_by, **settings).run().violations) for seed in range(SEEDS_TO_CATCH)
    )
    seed = next((seed for seed, found in runs if any(line.startswith(kinds) for line in found)), None)
    assert seed is not None
    print(f"reported by seed {seed}")
    monkeypatch.undo()
    assert not RandomRun(seed, provoked_by, **settings).run().violations


def test_every_planted_fault_is_tried():
    modules = (planted, defaults, transactions, tables, snapshots, shortcuts)
    defined = {
        it for module in modules for it in vars(module).values() if getmodule(it) is module and callable(it)
    }
    defined = {it for it in defined if not it.__name__.startswith("_")}
    assert defined == set(PLANTED)
