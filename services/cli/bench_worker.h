/* The trainer that `reknit bench allreduce` runs: `reknit bench-worker DIR ELEMENTS TENSORS DTYPE`.
 *
 * As it leaves, each worker stores DIR/BENCH_REPORT_PREFIX<pid>, a JSON object with `verified` (the
 * steps whose every element it checked), `mismatch` (the first that was wrong, or empty) and
 * `step_ms` (the steps that it timed, if it had share 0). */
#ifndef REKNIT_CLI_BENCH_WORKER_H
#define REKNIT_CLI_BENCH_WORKER_H

#define BENCH_WORKER_COMMAND "bench-worker"
#define BENCH_REPORT_PREFIX "bench-report-"

enum {
    BENCH_WARM_UP_STEPS = 5,   /* the second is verified */
    BENCH_COOL_DOWN_STEPS = 2, /* the last is verified */
};

int bench_worker(int argc, char **argv);

#endif
