/* The probe: a trainer that checks everything libreknit hands it, and misbehaves on request.
 * main.c lists the settings that steer it. */
#ifndef REKNIT_TESTS_PROBE_H
#define REKNIT_TESTS_PROBE_H

#include "reknit.h"

extern reknit *job;

/* main.c */

/* A worker that merely exited would be replaced, and nobody would know. So a broken promise is
 * also written to the file `violations`. */
#define EXPECT(condition) expect((condition), #condition)
void expect(bool holds, const char *condition);
/* A numeric setting, or 0 if it is not set. */
uint64_t option(const char *key);

/* model.c */

void model_declare(uint64_t dataset_size);
/* A share in two halves, so that a fault can come between them. */
/* With custom.frozen, a parameter is declared as state. True if the share has been discarded. */
bool model_request_missing_slot(void);
void model_begin_share(const reknit_work *work);
void model_finish_share(const reknit_work *work);
/* Checks the step's results against the reference fold, and applies them. */
void model_update(const reknit_work *work);
/* Flips a bit of the tensor `spare`, which no gradient depends on. */
void model_flip_bit(void);
/* These set one element of the parameter `f32`, or of the state tensor `spare`. */
void model_set_parameter_nan(void);
void model_set_parameter_infinite(void);
void model_set_state_nan(void);
/* Spoils this worker's gradients from now on, which shows that the checks can fail. */
void model_lie(void);

/* misuse.c: wrong calls, each of which must be refused and change nothing. */

void misuse_before_start(void);
void misuse_during(const reknit_work *work);

/* allocations.c */

/* By all threads and libraries so far. Always 0 under AddressSanitizer, which has its own heap. */
uint64_t allocation_count(void);

#endif
