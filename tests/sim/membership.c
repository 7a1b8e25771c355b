/* The membership core on the simulated network and disk. */
#include <stdlib.h>
#include <string.h>

#include "services/membership/core.h"
#include "tests/sim/fixed_ranks.h"

enum { MAX_PAUSES = 50 };

static void send_message(void *process, uint64_t route, const Message *message) {
    if (message->body_case == MESSAGE__BODY_SWAP && !((struct process *)process)->blown)
        history_note_swap(message->generation);
    if (message->body_case == MESSAGE__BODY_PLAN)
        oracle_note_plan(message);
    if (message->body_case == MESSAGE__BODY_PLAN && !((struct process *)process)->blown)
        reloads_record_plan(message->plan);
    survivors_check_plan(message);
    fixed_ranks_check_sent(process, message);
    agendas_note_decision(message);
    send_on(connection_of_route(route), process, message, NULL, NULL, 0);
}

static bool claim_generation(void *process, uint64_t number, struct error *error) {
    (void)error;
    block_on_storage(process);
    if (take_effect(process))
        history_claim(number);
    return true;
}

static void record_commit(void *process, struct stamp stamp, const Prepared *prepared) {
    (void)prepared;
    fixed_ranks_check_commit();
    block_on_storage(process);
    if (take_effect(process))
        history_add_commit(stamp);
}

static void record_resume(void *process, struct stamp stamp, uint64_t steps_lost) {
    if (!take_effect(process))
        return;
    survivors_check_resume(steps_lost);
    fixed_ranks_check_resume(steps_lost);
    history_add_resume(stamp, steps_lost);
}

static void record(void *process, const char *event, json_t *fields) {
    if (world.fault_mode == STORAGE_FAULTS && !world.may_lose_newcomer && !strcmp(event, "lost"))
        violation("slow storage made membership lose a process");
    block_on_storage(process);
    fixed_ranks_check_record(event, json_string_value(json_object_get(fields, "reason")));
    if (!strcmp(event, "pause") && ++world.pause_count > MAX_PAUSES)
        violation("the history has more than %d pause lines", MAX_PAUSES);
    if (!strcmp(event, "lost") || !strcmp(event, "left"))
        history_note_departure(json_string_value(json_object_get(fields, "name")));
    if (world.verbose) {
        char *text = json_dumps(fields, 0);
        trace("history: %s %s", event, text);
        free(text);
    }
    json_decref(fields);
}

static bool has_commit(void *process, struct stamp stamp) {
    (void)process;
    return history_lists(stamp);
}

/* A joiner takes over from after an early finish, if its trainers all die. */
static bool is_an_end(uint64_t step) {
    const struct script *script = &world.script;
    return step == world.settings.steps || (script->finish_step && step >= script->finish_step) ||
           script->quirk == FINISHES_ALONE;
}

static bool summarize(void *process, const struct summary *summary, struct error *error) {
    (void)error;
    if (!take_effect(process) || (!summary->steps && is_an_end(0)))
        return true;
    if (world.script.has_fixed_ranks) {
        fixed_ranks_check_summary(summary->steps);
        return true;
    }
    const struct image_label *last = disk_best();
    if (!is_an_end(summary->steps) || !last || last->stamp.step != summary->steps ||
        strcmp(last->digest, summary->digest) != 0)
        violation("the job ended without its last checkpoint");
    if (summary->steps < world.settings.steps && !history_has_finish(last->stamp))
        violation("the job ended early, with a state at which no trainer had finished");
    agendas_compare();
    bool has_last_word = summary->number_count &&
                         !strcmp(summary->numbers[summary->number_count - 1]->name, "last word");
    if (!has_last_word && !world.script.finishes_in_share && agendas_have_finished())
        violation("the summary lacks what the trainers said at their end");
    return true;
}

static const struct image_label *best_checkpoint(void *process) {
    (void)process;
    return disk_best();
}

static bool checkpoints_agree(void *process, const struct image_label *ours, struct error *error) {
    (void)process;
    return !disk_best() || image_label_agrees(ours, disk_best(), error);
}

static bool adopt_checkpoint(void *process, const struct image_label *label, uint64_t keep,
                             struct error *error) {
    block_on_storage(process);
    return !take_effect(process) || disk_adopt(label, keep) || fail(error, "its file is gone");
}

static void abandon_checkpoint(void *process, struct stamp stamp) {
    if (take_effect(process))
        disk_remove(stamp, true);
}

static void discard_checkpoint(void *process, struct stamp stamp, const char *cause) {
    (void)cause;
    if (take_effect(process))
        disk_remove(stamp, false);
}

static void start(struct process *process) {
    const struct membership_ports ports = {process,
                                           send_message,
                                           tell_supervisor,
                                           claim_generation,
                                           record_commit,
                                           record_resume,
                                           record,
                                           has_commit,
                                           summarize,
                                           best_checkpoint,
                                           checkpoints_agree,
                                           adopt_checkpoint,
                                           abandon_checkpoint,
                                           discard_checkpoint,
                                           documents_load,
                                           documents_store};
    const struct membership_setup setup = {&world.settings, (uint32_t)(process->id >> 32),
                                           history_ceiling(), history_now()};
    disk_remove_all(true);
    process->core = membership_new(&ports, &setup, now_ms());
}

static void arrive(struct process *process, const struct arrival *arrival) {
    uint64_t route = route_of(arrival->connection);
    if (arrival->kind == LOST)
        membership_route_lost(process->core, route, now_ms());
    if (arrival->kind != MESSAGE)
        return;
    const Message *message = arrival->parcel->message;
    arrival->sender->has_lease |= message->body_case == MESSAGE__BODY_HEARTBEAT;
    uint64_t dropped = membership_dropped(process->core);
    membership_receive(process->core, route, message, now_ms());
    if (message->body_case == MESSAGE__BODY_HOST_REPORT &&
        dropped == membership_dropped(process->core))
        history_note_report(arrival->sender, message);
    arrival->parcel->release(arrival->parcel);
}

static uint64_t tick(struct process *process) {
    if (world.membership_is_busy && !one_in(4))
        return now_ms() + 1;
    return membership_tick(process->core, now_ms());
}

static void stop(struct process *process) {
    membership_free(process->core);
}

const struct behaviour membership_behaviour = {start, arrive, tick, stop};

void request_reload(const struct settings *settings) {
    struct process *process = world.membership;
    if (!process || process->frozen)
        return;
    Reload *reload = PART(Reload, reload, .settings = settings_dump(settings));
    membership_receive(process->core, UINT64_MAX, WIRE(RELOAD, reload, reload, 0, 0), now_ms());
    free(reload->settings);
    attend(process);
}

void request_stop(void) {
    struct process *process = world.membership;
    if (!process || process->frozen)
        return;
    world.was_asked_to_stop = process->is_stopping = true;
    membership_stop(process->core, now_ms());
    attend(process);
}
