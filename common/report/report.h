/* What is made of a run's history for people and for CI. docs/reports.md defines every figure. */
#ifndef REKNIT_REPORT_REPORT_H
#define REKNIT_REPORT_REPORT_H

#include <stdio.h>

#include "common/report/timeline.h"

/* A drill's directory. */
#define VERDICT_FILE "report.json"
#define PAGE_FILE "report.html"
#define JUNIT_FILE "junit.xml"
#define DRILL_RUN_FOLDER "run"
#define DRILL_REFERENCE_FOLDER "reference"

enum { VERDICT_FORMAT = 1 };

/* Writes report.html, and junit.xml too if there is a verdict, which is the value of report.json.
 * It and the reference may be NULL, and either directory may lack a history. */
bool report_write(const char *run_directory, const char *reference_directory, const json_t *verdict,
                  const char *out_directory, struct error *error);

/* The page of a run that is going on, for a server: it reloads itself. Its commits are thinned, so
 * that a long history takes little longer than a short one. */
bool report_print_live(FILE *out, const char *run_directory, struct error *error);

/* How the job got over a fault: a new object of total_ms and its parts, detect_ms, swap_ms,
 * transfer_ms and redo_ms. Times are Unix seconds, and the next fault's is INFINITY if there is
 * none. NULL if the job never got over it, or if it needed no swap: it committed a step, and no
 * swap began before the next fault. */
json_t *recovery_split(const struct timeline *timeline, double fault_time, double next_fault_time);
/* For a fault that passed by itself: the longest wait for a commit that began while it lasted. */
json_t *recovery_without_swap(const struct timeline *timeline, double fault_time, double end_time);

#endif
