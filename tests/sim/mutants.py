"""Leaves out each rule of the protocol in turn, and requires the simulator to notice.

`make test-mutants` runs this with the compiler and the simulator's objects in the environment.
`RULES=REGEX` picks some rules.
"""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Far more than any rule takes, since every change to the protocol deals the seeds anew.
SEEDS = 50_000
# Tried before the search, which takes long for these rules. A stale entry only costs that time.
KNOWN_SEEDS = {
    "an interrupted rank gets its share again for an all-gather in a rest": 302156,
    "an all-gather needs every rank": 56204,
    "a finish stands though a worker that was away comes back": 35928,
    "a stray of a step starts over": 29028,
    "a finish without all ranks does not delay a checkpoint": 25397,
    "a host without ranks drains at once": 11024,
    "the last commit of an attempt waits for the previous checkpoint": 10907,
    "of two assignments of the ranks, one is dropped": 8288,
    "a rest lets a trainer come to a meeting in the step": 6928,
    "ranks are not assigned while an absent host may hold steps": 5219,
    "an all-gather is interrupted for an export": 5075,
    "a snapshot that is not finite is never sent": 4469,
}

# The rule, the file that keeps it, the code that does, and what stands there instead.
STEP_RULES = [
    (
        "membership drops messages of another generation",
        "membership/core.c",
        "if (message->generation != m->generation) return false;",
        "",
    ),
    (
        "a reducer drops a late plan or commit",
        "reducer/core.c",
        "if (message->generation != r->generation) return false;",
        "",
    ),
    (
        "a reducer drops chunks of another generation",
        "reducer/core.c",
        "!is_current || !r->round ||",
        "!r->round ||",
    ),
    (
        "a reducer drops offers of another generation",
        "reducer/workers.c",
        "if (message->generation != r->generation) return false;",
        "",
    ),
    (
        "a task of an ended generation has no effect",
        "worker/tasks.c",
        '#include "services/worker/core_private.h"',
        '#include "services/worker/core_private.h"\n#define is_current(core, _) (core->stint)',
    ),
    (
        "generations carry a random tag",
        "membership/core.c",
        "m->tag = setup->tag;",
        "",
    ),
    (
        "results go only to memory that its worker has released",
        "reducer/round.c",
        "buckets = MIN(buckets, round->seats[i].offered);",
        "if (round->seats[i].hand->shares) buckets = MIN(buckets, round->seats[i].offered);",
    ),
    (
        "a worker is prepared only with the merged buffers",
        "reducer/round.c",
        "is_whole && round->now.value_parts == round->value_parts",
        "is_whole",
    ),
    (
        "a commit awaits both parts of the buffers",
        "reducer/round.c",
        "round->now.value_parts |= part;",
        "round->now.value_parts = round->value_parts;",
    ),
    (
        "a buffer that changes after it has left is sent again",
        "worker/values.c",
        "session_redo(values->job, reason.text);",
        "",
    ),
    (
        "a commit waits for every host",
        "membership/commit.c",
        "if (--m->hosts_awaited == 0)",
        "m->hosts_awaited = 0;",
    ),
    (
        "the commit line is written before the commit is sent",
        "membership/commit.c",
        "m->ports.record_commit(m->ports.context, m->position, m->metrics);",
        "",
        "if (m->fault_ms) note_recovery(m);",
        "m->ports.record_commit(m->ports.context, m->position, m->metrics);",
    ),
    (
        "a generation is durable before it is announced",
        "membership/swap.c",
        "!m->ports.claim_generation(m->ports.context, m->highest_number + 1, &error)",
        "false",
    ),
    (
        "a generation is above the workers'",
        "membership/roster.c",
        "m->highest_number = MAX(m->highest_number, generation_number(card->highest_generation));",
        "",
        "if (card->highest_generation > m->generation)",
        "if (false)",
    ),
    (
        "a generation is above the checkpoints'",
        "membership/swap.c",
        "if (checkpoint) m->highest_number =",
        "if (false) m->highest_number =",
    ),
    (
        "nothing of a reducer's round outlives a swap",
        "reducer/core.c",
        "reducer_drop_round(r); r->generation =",
        "r->generation =",
        "r->round = round_new(r, message);",
        "struct round *fresh = round_new(r, message);"
        "if (r->round && fresh) fresh->now = r->round->now;"
        "r->round = fresh;",
    ),
    (
        "a worker reports its prepared result",
        "worker/core.c",
        "prepared.generation ? STAMP_PART(prepared) : NULL",
        "NULL",
    ),
    (
        "a prepared result wins only with a commit line",
        "membership/winner.c",
        "m->ports.has_commit(m->ports.context, prepared)",
        "true",
    ),
    (
        "the highest stamp wins",
        "membership/winner.c",
        "if (!winner->holder || stamp_before(winner->stamp, stamp))",
        "if (!winner->holder || stamp_equal(stamp_of(worker->stamp), winner->stamp))",
    ),
    (
        "checkpoints compete with workers",
        "membership/winner.c",
        "checkpoint && stamp_before(winner.stamp, checkpoint->stamp)",
        "false",
    ),
    (
        "a repeated step has the settings that it had first",
        "membership/planner.c",
        "settings_log_dump_for_plan(m)",
        "settings_dump(&m->settings)",
    ),
    (
        "a repeated reload gets its swap",
        "membership/commit.c",
        "settings_log_request_swap(m);",
        "",
    ),
    (
        "a restarted membership knows the settings of earlier steps",
        "membership/core.c",
        "settings_log_load(m);",
        "",
    ),
    (
        "going back is put on record",
        "membership/planner.c",
        "m->ports.record_resume(m->ports.context, start, lost);",
        "",
    ),
    (
        "a restarted membership waits a lease for better",
        "membership/swap.c",
        "((m->doubt_until_ms && !m->ranks.is_complete) || checkpoint_in_progress(m))",
        "checkpoint_in_progress(m)",
    ),
    (
        "a worker prepared for the winner applies it",
        "worker/core.c",
        "settle_prepared(core, stamp_of(plan->start));",
        "settle_prepared(core, (struct stamp){0});",
    ),
    (
        "a worker whose stamp differs is a joiner",
        "membership/planner.c",
        ".joiner = !winner_held_by(winner, worker)",
        ".joiner = !winner->holder",
    ),
    (
        "digests decide at step 0",
        "membership/winner.c",
        "winner->stamp.step || worker->initial_hash == winner->holder->initial_hash",
        "true",
    ),
    (
        "nodes are offered again only for the same shares",
        "worker/tasks.c",
        "keep = hand_share(hand, i) == hand_share(&core->stack.hand, i);",
        ";",
    ),
    (
        "nodes are offered again only from the same state",
        "worker/tasks.c",
        "move_stamp(core, task->stamp);",
        "core->stamp = task->stamp;",
    ),
    (
        "nodes are offered again only in the same layout",
        "worker/core.c",
        "core->stack.is_stale |= hash != core->stack.order_hash;",
        "",
    ),
    (
        "a gradient that changes after it has left is sent again",
        "worker/gradients.c",
        "bucket < job->offered_buckets",
        "bucket > UINT16_MAX",
    ),
    (
        "a share that is skipped late retracts its buckets",
        "worker/gradients.c",
        "if (job->offered_buckets) session_redo(",
        "if (false) session_redo(",
    ),
    (
        "a share that is skipped late retracts its buffers",
        "worker/values.c",
        "session_redo(values->job, reason); values->sent_early = false;",
        "(void)reason;",
    ),
    (
        "a worker whose arena has grown attaches again",
        "worker/unfreeze.c",
        "session_attach(job);",
        "",
    ),
    (
        "a reducer swaps when a worker's arena has grown",
        "reducer/workers.c",
        'URGENCY__AT_ONCE, "%s has allocated more gradient slots"',
        'URGENCY__AT_BOUNDARY, "%s has allocated more gradient slots"',
    ),
    (
        "only a verified state gets a stamp",
        "worker/tasks.c",
        "if (flaw) {",
        "if (false) {",
    ),
    (
        "a donor serves the committed buffers",
        "worker/values.c",
        "copy_buffers(values, TAKE_ALL); copy_buffers(values, RESTORE_COMMITTED);",
        "copy_buffers(values, TAKE_ALL);",
    ),
    (
        "workers stay until the last checkpoint is in place",
        "membership/commit.c",
        "(checkpoint_holds(m, m->position) || !checkpoint_is_enabled(m))",
        "true",
    ),
]

MEETING_RULES = [
    (
        "whoever has the minutes answers with them",
        "worker/attendance.c",
        "if (page) a->setup.send",
        "if (false) a->setup.send",
    ),
    (
        "a meeting waits for everybody",
        "membership/meetings.c",
        "if (!motion) return false;",
        "if (!motion) continue;",
    ),
    (
        "a motion is brought again after a swap",
        "worker/attendance.c",
        "a->call_count = 0; bring_up(a);",
        "a->call_count = 0;",
    ),
    (
        "a call reaches workers whose report is on its way",
        "reducer/workers.c",
        "if (r->workers[i]->asked) workers_send",
        "if (r->workers[i]->member) workers_send",
    ),
    (
        "a forgotten meeting is not held again",
        "membership/meetings.c",
        "if (is_forgotten)",
        "if (false)",
    ),
    (
        "a voice that is lost between two parts is dropped",
        "worker/attendance.c",
        "free_voice(voice); continue;",
        "a->voices[kept++] = *voice; continue;",
    ),
    (
        "purposes must match",
        "worker/attendance.c",
        "check_purposes(a, minutes);",
        "",
    ),
    (
        "a worker that has gone past a meeting says so",
        "worker/attendance.c",
        "else excuse(a, call, STANCE__ELSEWHERE);",
        "",
    ),
    (
        "a joiner is absent from what it skips",
        "worker/attendance.c",
        "a->is_joiner && call->stage != STAGE__PROLOGUE;",
        "false;",
    ),
    (
        "a stray of the prologue starts over",
        "membership/strays.c",
        "a->n_prologue_sittings, b->prologue_sittings",
        "0, b->prologue_sittings",
    ),
    (
        "a stray of a step starts over",
        "membership/strays.c",
        "a->n_step_sittings, b->step_sittings",
        "0, b->step_sittings",
    ),
    (
        "joiners wait for the end of a step, even below workers.min",
        "membership/admission.c",
        "bool defers = (is_mid_step &&",
        "bool defers = (is_mid_step && holders >= m->settings.workers.min &&",
    ),
    (
        "a trainer that cannot catch up is turned away",
        "membership/admission.c",
        "|| !can_catch_up(m, winner, at.worker, &error)",
        "",
    ),
    (
        "a rest lets a trainer come to a meeting in the step",
        "worker/tasks.c",
        "if (!attendance_is_called(core->attendance))",
        "if (true)",
    ),
    (
        "extras are saved afresh for each image",
        "worker/next.c",
        "job->extras->is_current = false;",
        ";",
    ),
    (
        "a joiner loads the extras",
        "worker/duties.c",
        "job->extras && is_wanted && works",
        "false",
    ),
    (
        "a share's named metrics are its own",
        "worker/values.c",
        "if (numbers) numbers->count = 0;",
        "",
    ),
]

CLOSING_RULES = [
    (
        "a finish is everybody's",
        "membership/meetings.c",
        "return finishers && finishers == minutes->n_motions;",
        "return finishers;",
    ),
    (
        "an adjournment outlives membership",
        "membership/closing.c",
        "if (at.worker->has_adjourned)",
        "if (false)",
    ),
    (
        "a finish is taken back when its state is lost",
        "membership/swap.c",
        "closing_reconsider(m, &winner);",
        "",
    ),
    (
        "the last rest waits for a finish that has begun",
        "membership/commit.c",
        "&& !meetings_await_finish(m)",
        "",
    ),
    (
        "a finish stands though a worker that was away comes back",
        "membership/meetings.c",
        "if (m->last_word && occasion_compare(minutes->occasion, m->last_word->occasion) == 0)",
        "if (false)",
    ),
    (
        "only an applied state is adjourned",
        "membership/closing.c",
        "bool is_due = is_applied &&",
        "bool is_due =",
    ),
    (
        "an epilogue that has lost its checkpoint fails",
        "membership/closing.c",
        "m->is_adjourned && !checkpoint_holds(m, m->position)",
        "false",
    ),
]

LATE_SURVIVOR_RULES = [
    (
        "a restarted membership waits for the hosts that it knows",
        "membership/core.c",
        "absent_hosts_load(m);",
        "",
    ),
    (
        "no step is given up while an absent host may hold it",
        "membership/swap.c",
        "absent_hosts_await_state(m, winner) ||",
        "",
    ),
]

SERVICE_FAULT_RULES = [
    (
        "a per_worker plan waits for a host whose reducer is being replaced",
        "membership/roster.c",
        "absent_hosts_handle_loss(m, peer);",
        "",
    ),
    (
        "a per_worker plan waits for the survivors of a replaced reducer",
        "membership/roster.c",
        "peer->reconnecting_count = card->reconnecting_count;",
        "",
    ),
]

STORAGE_RULES = [
    (
        "membership confirms leases while it is blocked on storage",
        "membership/core.c",
        "roster_confirm_lease(m, m->peers[i]);",
        ";",
    ),
    (
        "time that membership is blocked on storage expires no lease",
        "membership/core.c",
        "if (pace_overslept(&m->pace, now_ms, m->settings.membership.lease_ms))",
        "if (false)",
    ),
]

NON_FINITE_RULES = [
    (
        "a snapshot that is not finite is never sent",
        "worker/duties.c",
        "if (!image || finite_check_snapshot(job))",
        "",
    ),
    (
        "a state that is not finite gets no emergency checkpoint",
        "membership/non_finite.c",
        "m->is_state_invalid = true;",
        "",
    ),
]

EMERGENCY_RULES = [
    (
        "a failed reducer leaves its workers running for an emergency checkpoint",
        "reducer/core.c",
        "i < r->worker_count && !r->retains_workers;",
        "i < r->worker_count;",
    ),
]

FIXED_RANK_RULES = [
    (
        "membership adopts the highest attempt",
        "membership/ranks.c",
        "if (attempt > m->ranks.attempt)",
        "if (false)",
    ),
    (
        "workers of an earlier attempt are not polled",
        "reducer/workers.c",
        "worker->dismissed |= fixed && fixed->attempt < r->attempt;",
        "",
    ),
    (
        "a supervisor learns of a new attempt",
        "reducer/workers.c",
        "progress->attempt = r->attempt;",
        "",
    ),
    (
        "a rank that stays silent is reported to its supervisor",
        "reducer/workers.c",
        "card->fixed_rank && worker->evicted &&",
        "false &&",
    ),
    (
        "a replacement has time to start after a silent rank is killed",
        "membership/ranks.c",
        "2 * m->settings.workers.start_timeout_ms",
        "m->settings.workers.start_timeout_ms",
    ),
    (
        "a step waits for every rank",
        "membership/ranks.c",
        "missing_rank == ranks->world_size :",
        "true :",
    ),
    (
        "a step is not planned across a partition",
        "membership/swap.c",
        "census.workers < m->ranks.world_size",
        "false",
    ),
    (
        "ranks are assigned only to complete hosts",
        "membership/ranks.c",
        "!counts.are_hosts_complete ||",
        "",
    ),
    (
        "the next attempt waits for all hosts",
        "membership/ranks.c",
        "counts.host_count >= m->ranks.required_host_count",
        "true",
    ),
    (
        "only an explicit workers.min shrinks the world",
        "membership/ranks.c",
        "m->is_minimum_explicit &&",
        "",
    ),
    (
        "of two assignments of the ranks, one is dropped",
        "membership/ranks.c",
        "strays_dismiss_all(m);",
        "winner_find(m);",
    ),
    (
        "a new attempt does not wait for the state of the last",
        "membership/ranks.c",
        "absent_hosts_forget_all(m);",
        "",
    ),
    (
        "a worker reports its rank at once",
        "worker/liaison.c",
        "had_no_rank && !awaits_rank(job)",
        "false",
    ),
    (
        "a replacement keeps the rank order of its name",
        "worker/attendance.c",
        "a->has_fixed_ranks ? a->first_entry_count > 0 : a->since",
        "a->since",
    ),
    (
        "a worker without a rank restarts all ranks",
        "membership/ranks.c",
        'request_resize(m, at.worker->name, "has joined");',
        "",
    ),
    (
        "a rank that leaves ends the attempt",
        "membership/ranks.c",
        "at.worker->leaving && m->ranks.has_extras",
        "false",
    ),
    (
        "a host without ranks drains at once",
        "membership/ranks.c",
        "(!m->ranks.world_size ||",
        "(",
    ),
    (
        "a commit makes the state inconsistent",
        "worker/core.c",
        "core->is_mid_iteration = core->setup.has_fixed_rank;",
        "",
    ),
    (
        "an inconsistent state is not hashed or exported",
        "worker/tasks.c",
        "step->stage == TO_EXPORT && core->is_mid_iteration",
        "false",
    ),
    (
        "a trainer can decline in REKNIT_SAVE",
        "worker/next.c",
        "job->extras->is_current = worker_is_consistent(job->core);",
        "",
    ),
    (
        "a rank that is blocked inside an iteration declines at once",
        "worker/core.c",
        "decline_if_blocked(core, plan, self);",
        "",
    ),
    (
        "an all-gather is interrupted for an export",
        "worker/meet.c",
        "return job->task.kind != TASK_UPDATE &&",
        "return false &&",
    ),
    (
        "a donor that declines restarts all ranks",
        "membership/safekeeping.c",
        "m->joiners_await_export && worker_id == m->deputy",
        "false",
    ),
    (
        "a declined checkpoint is not waited for",
        "membership/safekeeping.c",
        "m->peers[i]->saving &= m->peers[i]->card->id != m->draft.keeper;",
        ";",
    ),
    (
        "a trainer without extras gets no checkpoint",
        "membership/safekeeping.c",
        "return !m->ranks.is_fixed || m->ranks.has_extras;",
        "return true;",
    ),
    (
        "ranks learn of a periodic checkpoint in a commit",
        "membership/safekeeping.c",
        "|| is_unannounced",
        "",
    ),
    (
        "a requested checkpoint is taken",
        "membership/safekeeping.c",
        "|| ranks_is_checkpoint_requested(m, step)",
        "",
    ),
    (
        "a planned swap does not postpone a stop",
        "membership/commit.c",
        "m->boundary_swap.text[0] && !ends_attempt",
        "m->boundary_swap.text[0] && !is_last",
    ),
    (
        "a stop does not wait for a rank that has exited",
        "membership/ranks.c",
        "!meetings_turnout(m).workers || has_waited_for(m, m->settings.membership.lease_ms)",
        "!meetings_turnout(m).workers",
    ),
    (
        "a declined state is not asked for again",
        "membership/safekeeping.c",
        "m->ranks.declined_state = m->position;",
        ";",
    ),
    (
        "a requested checkpoint outlasts a planned swap",
        "membership/safekeeping.c",
        "&& !ranks_is_checkpoint_requested(m, m->position.step);",
        ";",
    ),
]

FIXED_RANK_SERVICE_FAULT_RULES = [
    (
        "ranks are not assigned while their holders may reconnect",
        "membership/ranks.c",
        "if (absent_hosts_may_reconnect(m)) return false;",
        "",
    ),
    (
        "a plan waits for every rank's model",
        "membership/ranks.c",
        "m->ranks.has_all_models &= !of_guests;",
        "",
    ),
    (
        "an all-gather needs every rank",
        "membership/meetings.c",
        "&& ranks_can_allgather(m);",
        ";",
    ),
    (
        "a finish without all ranks does not delay a checkpoint",
        "membership/meetings.c",
        "if (!ranks_can_allgather(m)) return false;",
        "",
    ),
    (
        "a worker that has yet to learn its rank blocks no step",
        "membership/ranks.c",
        "if (at.worker->is_guest != of_guests ||",
        "m->ranks.has_all_models &= fixed->world_size > 0; if (at.worker->is_guest != of_guests ||",
    ),
    (
        "a stop waits a lease for a missing rank",
        "membership/swap.c",
        "&& ranks_may_reconnect(m)",
        "&& false",
    ),
    (
        "the last commit of an attempt waits for the previous checkpoint",
        "membership/safekeeping.c",
        "|| ranks_must_leave_attempt(m)",
        "",
    ),
]

FIXED_RANK_FULL_DISK_RULES = [
    (
        "an interrupted rank gets its share again for an all-gather in a rest",
        "worker/tasks.c",
        "&& !(core->setup.has_fixed_rank && !core->stack.finished)",
        "",
    ),
    (
        "a stop takes no further step after its checkpoint has failed",
        "membership/swap.c",
        "|| should_retry_checkpoint(m, winner)",
        "",
    ),
]

FIXED_RANK_LATE_SURVIVOR_RULES = [
    (
        "ranks are not assigned while an absent host may hold steps",
        "membership/ranks.c",
        "&& absent_hosts_await_state(m, winner)",
        "&& false",
    ),
]

# Each with the first seed and the stride of the jobs in which it matters: see main.c.
MUTANTS = [
    *((8, 9, *rule) for rule in FIXED_RANK_RULES),
    *((8, 63, *rule) for rule in FIXED_RANK_SERVICE_FAULT_RULES),
    *((8, 252, *rule) for rule in FIXED_RANK_FULL_DISK_RULES),
    *((71, 99, *rule) for rule in FIXED_RANK_LATE_SURVIVOR_RULES),
    *((3, 22, *rule) for rule in NON_FINITE_RULES),
    *((1, 2, *rule) for rule in EMERGENCY_RULES),
    *((1, 22, *rule) for rule in STORAGE_RULES),
    *((1, 2, *rule) for rule in STEP_RULES),
    *((2, 2, *rule) for rule in MEETING_RULES),
    *((6, 6, *rule) for rule in CLOSING_RULES),
    *((5, 11, *rule) for rule in LATE_SURVIVOR_RULES),
    *((4, 22, *rule) for rule in SERVICE_FAULT_RULES),
]


def mutate(text, *edits):
    for code, replacement in zip(edits[::2], edits[1::2], strict=True):
        pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", code)))
        text, count = re.subn(pattern, replacement, text)
        if count != 1:
            sys.exit(f"{count} places match: {code}")
    return text


def run(variable, *arguments):
    subprocess.run([*shlex.split(os.environ[variable]), *map(str, arguments)], check=True)


def find_failure(program, first_seed, stride, seed_count):
    command = [program, f"--seed={first_seed}", f"--stride={stride}", f"--seeds={seed_count}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    return re.search(r"FAILED at .* ms: (.*)\nreplay: --seed (\d+)", result.stdout)


def is_caught(number):
    first_seed, stride, rule, file, *edits = MUTANTS[number]
    program = Path(os.environ["MUTANT_FOLDER"], str(number))
    source, mutant = program.with_suffix(".c"), program.with_suffix(".o")
    source.write_text(mutate(Path("services", file).read_text(), *edits))
    run("COMPILE", "-w", "-O1", "-g0", "-c", source, "-o", mutant)
    original = f"/services/{file.removesuffix('.c')}.o"
    others = [word for word in shlex.split(os.environ["INPUTS"]) if not word.endswith(original)]
    run("LINK", "-s", mutant, *others, "-o", program)
    found = find_failure(program, KNOWN_SEEDS.get(rule, first_seed), stride, 1)
    found = found or find_failure(program, first_seed, stride, SEEDS)
    verdict = f"seed {found[2]}: {found[1]}" if found else "NOT NOTICED"
    print(f"without '{rule}': {verdict}", flush=True)
    return found is not None


def main(pattern=""):
    Path(os.environ["MUTANT_FOLDER"]).mkdir(parents=True, exist_ok=True)
    chosen = [number for number, mutant in enumerate(MUTANTS) if re.search(pattern, mutant[2])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = sum(pool.map(is_caught, chosen))
    print(f"mutants: {caught} passed, {len(chosen) - caught} failed")
    return not chosen or caught != len(chosen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
