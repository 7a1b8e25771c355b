/* A buffer policy of your own: a shared object that defines `reknit_policy_v1`.
 *
 *     buffers:
 *       - {match: "*.scale", policy: plugin, plugin: my_policy.so, argument: "0.9"}
 *
 * It runs in a process of its own, one for each rule, beside the job's buffers service. That
 * process may be replaced at any time, and a step may be merged twice. So the state is for caches
 * and scratch memory: a result must depend on the arguments alone, or the job's bits will depend on
 * its faults. */
#ifndef REKNIT_POLICY_H
#define REKNIT_POLICY_H

#include "reknit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Every pointer is aligned for the type, and valid only during the call. */
typedef struct {
    const char *name;
    reknit_dtype dtype;
    int ndim;
    int64_t shape[8];
    size_t elements, bytes;
    bool changed;              /* By any share. If not, `merged` is ignored. */
    const void *committed;     /* What every share started from. */
    const void *const *shares; /* What each share ended with. */
    void *merged;              /* The result. It starts as a copy of `committed`. */
} reknit_policy_buffer;

typedef struct {
    uint64_t step;
    uint32_t share_count;
    const double *weights; /* By share. Any of them may be 0. */
    size_t buffer_count;
    const reknit_policy_buffer *buffers; /* All that the rule matched and that have an element. */
} reknit_policy_step;

/* `open` and `merge` return NULL, or a line that says what went wrong. */
typedef struct {
    const char *(*open)(const char *argument, void **state); /* May be NULL. */
    const char *(*merge)(void *state, const reknit_policy_step *step);
    void (*close)(void *state); /* May be NULL. Called if a reload replaces it, not at the end. */
} reknit_policy;

extern __attribute__((visibility("default"))) const reknit_policy reknit_policy_v1;

#ifdef __cplusplus
}
#endif

#endif
