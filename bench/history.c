/* Writes the history of a long run through membership's own code, under the default limits.
 * The run has a checkpoint every 1,000 steps and a fault every 10,000. */
#include "services/membership/history.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/settings/settings.h"

enum { CHECKPOINT_STEPS = 1000, FAULT_STEPS = 10000, TAG = 2000000000 };

static void swap(struct history *history, json_int_t generation, json_int_t after_step) {
    history_event(history, "swap",
                  json_pack("{sI ss}", "generation", generation, "reason", "worker-0-1 has died"));
    history_event(history, "plan",
                  json_pack("{sI sI s[s] s[ss]}", "generation", generation, "after_step",
                            after_step, "hosts", "host-0", "workers", "worker-0-0", "worker-0-1"));
}

static void write_run(struct history *history, json_int_t steps) {
    Number *loss = PART(Number, number, .name = "loss");
    for (json_int_t step = 1, generation = 0; step <= steps; step++) {
        if (step % FAULT_STEPS == 1)
            swap(history, ++generation, step - 1);
        loss->value = 1 / (1 + (double)step / 1e6);
        history_commit(history, (struct stamp){generation_make(generation, TAG), step}, &loss, 1);
        if (step % CHECKPOINT_STEPS == 0)
            history_event(
                history, "checkpoint",
                json_pack("{sI ss}", "step", step, "digest", "e1eb814abb9fa28d7d84a902fe5e8a0a"));
    }
}

int main(int argc, char **argv) {
    static struct settings defaults;
    struct error error = {"name a directory and a number of steps"};
    json_int_t steps = argc == 3 ? strtoll(argv[2], NULL, 10) : 0;
    struct history *history = steps > 0 ? history_open(argv[1], &error) : NULL;
    if (!history || !settings_parse(&defaults, "", &error) ||
        !history_limit(history, defaults.history.max_bytes, defaults.history.keep, &error)) {
        fprintf(stderr, "%s: %s\n", argv[0], error.text);
        return EXIT_BAD_INPUT;
    }
    write_run(history, steps);
    history_close(history);
    return EXIT_OK;
}
