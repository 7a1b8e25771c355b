#ifndef REKNIT_MONITOR_METRICS_H
#define REKNIT_MONITOR_METRICS_H

#include <jansson.h>
#include <stdio.h>

#define METRICS_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* A snapshot, in Prometheus's text format. */
void metrics_print(FILE *out, const json_t *status);

#endif
