#include "services/membership/monitor/metrics.h"

#include <string.h>

#include "common/base/basics.h"

#define PREFIX "reknit_"
#define GAUGE "gauge"
#define COUNTER "counter"

/* `field` of the snapshot's `section`, or of the snapshot itself. A section that is a list gives a
 * sample for each of its items. */
static const struct family {
    const char *name, *type, *section, *field, *help;
} families[] = {
    {"step", GAUGE, NULL, "step", "The last committed step."},
    {"target_steps", GAUGE, NULL, "steps", "The step at which the job ends."},
    {"steps_per_second", GAUGE, NULL, "steps_per_second", "The step rate, of late."},
    {"last_commit_timestamp_seconds", GAUGE, NULL, "last_commit_time",
     "When the last step was committed."},
    {"generation", GAUGE, NULL, "generation", "The number of the process group."},
    {"members", GAUGE, NULL, "members", "Workers in the process group."},
    {"checkpoint_step", GAUGE, NULL, "checkpoint_step", "The step of the best checkpoint."},
    {"last_recovery_seconds", GAUGE, NULL, "last_recovery_ms",
     "From the last fault being noticed to the next commit."},
    {"gradient_bytes", GAUGE, NULL, "gradient_bytes", "The size of all the model's gradients."},
    {"commits_total", COUNTER, "totals", "commits", "Steps committed."},
    {"swaps_total", COUNTER, "totals", "swaps", "Generations announced."},
    {"recoveries_total", COUNTER, "totals", "recoveries", "Faults that the job has got over."},
    {"recovery_seconds_total", COUNTER, "totals", "recovery_ms",
     "Time that recoveries have taken."},
    {"lost_steps_total", COUNTER, "totals", "steps_lost",
     "Committed steps that had to be repeated."},
    {"checkpoint_failures_total", COUNTER, "totals", "checkpoint_failures",
     "Checkpoints that could not be written."},
    {"reduced_bytes_total", COUNTER, "totals", "reduced_bytes",
     "The gradients' size times the commits."},
    {"host_benched", GAUGE, "hosts", "benched", "1 while a host sits out a partition."},
    {"host_sent_bytes_total", COUNTER, "hosts", "sent_bytes",
     "Tensor bytes that a reducer has sent to other hosts."},
    {"host_received_bytes_total", COUNTER, "hosts", "received_bytes",
     "Tensor bytes that a reducer has received from other hosts."},
    {"worker_shares", GAUGE, "workers", "shares", "Shares that a worker computes in a step."},
    {"worker_step_seconds", GAUGE, "workers", "step_ms",
     "From the start of a step to a worker's last gradient, of late."},
    {"worker_lag_seconds", GAUGE, "workers", "lag_ms",
     "A worker's step time less that of the fastest."},
};

static const char *const states[] = {"starting",  "training", "swapping", "paused", "stalled",
                                     "finishing", "finished", "stopped",  "failed"};

static const char *text_of(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void print_heading(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP " PREFIX "%s %s\n# TYPE " PREFIX "%s %s\n", name, help, name, type);
}

static void print_escaped(FILE *out, const char *text) {
    for (; *text; text++) {
        if (strchr("\\\"\n", *text))
            fputc('\\', out);
        fputc(*text == '\n' ? 'n' : *text, out);
    }
}

/* `labels` are NAME, VALUE, ..., NULL. */
static void print_series(FILE *out, const char *name, const char *const *labels) {
    fprintf(out, PREFIX "%s", name);
    for (size_t i = 0; labels[i]; i += 2) {
        fprintf(out, "%c%s=\"", i ? ',' : '{', labels[i]);
        print_escaped(out, labels[i + 1]);
        fputc('"', out);
    }
    fputs(*labels ? "} " : " ", out);
}

#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void print_sample(FILE *out, const struct family *family, const json_t *object,
                         const char *const *labels) {
    const json_t *value = json_object_get(object, family->field);
    if (!json_is_number(value) && !json_is_boolean(value))
        return;
    double number = json_number_value(value) + json_is_true(value);
    print_series(out, family->name, labels);
    fprintf(out, "%.15g\n", strstr(family->field, "_ms") ? number / 1e3 : number);
}

static void print_family(FILE *out, const struct family *family, const json_t *status) {
    print_heading(out, family->name, family->type, family->help);
    const json_t *section = family->section ? json_object_get(status, family->section) : status;
    print_sample(out, family, section, (const char *const[]){NULL});
    for (size_t i = 0; i < json_array_size(section); i++) {
        const json_t *item = json_array_get(section, i);
        const char *name = text_of(item, "name"), *host = text_of(item, "host");
        print_sample(out, family, item,
                     host ? LABELS("host", host, "worker", name) : LABELS("host", name));
    }
}

static void print_trainer_metrics(FILE *out, json_t *metrics) {
    print_heading(out, "trainer_metric", GAUGE, "The value that the trainer last logged.");
    const char *name;
    const json_t *value;
    json_object_foreach(metrics, name, value) {
        print_series(out, "trainer_metric", LABELS("name", name));
        if (json_is_number(value))
            fprintf(out, "%.17g\n", json_number_value(value));
        else
            fputs("NaN\n", out);
    }
}

void metrics_print(FILE *out, const json_t *status) {
    print_heading(out, "info", GAUGE, "The job's name and reknit's release.");
    print_series(out, "info",
                 LABELS("name", text_of(status, "name"), "release", text_of(status, "release")));
    fputs("1\n", out);
    print_heading(out, "state", GAUGE, "1 for the state that the job is in.");
    for (size_t i = 0; i < COUNT_OF(states); i++) {
        print_series(out, "state", LABELS("state", states[i]));
        fprintf(out, "%d\n", strcmp(states[i], text_of(status, "state")) == 0);
    }
    for (size_t i = 0; i < COUNT_OF(families); i++)
        print_family(out, &families[i], status);
    print_trainer_metrics(out, json_object_get(status, "metrics"));
}
