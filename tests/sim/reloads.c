/* The invariant that a repeated step has the settings that it had first. Each reload sets
 * trainer.learning_rate, which the test model ignores, to a new version number. */
#include <inttypes.h>
#include <string.h>

#include "tests/sim/sim.h"

static struct {
    double step_versions[MAX_SIM_STEPS + 2]; /* that each step must have */
    double requested_version, highest_planned_version, planned_version;
} state;

void reloads_clear(void) {
    memset(&state, 0, sizeof state);
}

double reloads_get_next_version(void) {
    return state.requested_version =
               MAX(state.requested_version, world.settings.trainer.learning_rate) + 1;
}

static double parse_version(const char *text) {
    static struct settings settings;
    struct error error;
    settings_parse(&settings, text, &error);
    return settings.trainer.learning_rate;
}

void reloads_tell_supervisor(const Reload *reload) {
    world.settings.trainer.learning_rate = parse_version(reload->settings);
}

void reloads_record_plan(const Plan *plan) {
    state.planned_version = parse_version(plan->settings);
    if (state.planned_version <= state.highest_planned_version)
        return;
    uint64_t first_step = state.highest_planned_version ? plan->start->step + 1 : 1;
    for (uint64_t step = first_step; step < COUNT_OF(state.step_versions); step++)
        state.step_versions[step] = state.planned_version;
    state.highest_planned_version = state.planned_version;
}

void reloads_check_commit(uint64_t step) {
    if (state.planned_version != state.step_versions[step])
        violation("step %" PRIu64 " was committed with settings version %g, expected %g", step,
                  state.planned_version, state.step_versions[step]);
}
