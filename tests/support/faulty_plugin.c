/* A plug-in that keeps the last share's value, and goes wrong as its argument says:
 * "FAULT STEP [MARKER]". With a marker, only while that file does not exist; the fault makes it. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "services/buffers/reknit_policy.h"

static char fault[16], step_text[16], marker[PATH_MAX];

static const char *open_faulty(const char *argument, void **state) {
    *state = fault;
    sscanf(argument, "%15s %15s %4095s", fault, step_text, marker);
    return NULL;
}

static bool is_due(uint64_t step) {
    if (step != strtoull(step_text, NULL, 10))
        return false;
    return !*marker || close(open(marker, O_CREAT | O_EXCL | O_WRONLY, 0600)) == 0;
}

static const char *merge_faulty(void *state, const reknit_policy_step *step) {
    if (is_due(step->step)) {
        if (strcmp(state, "crash") == 0)
            abort();
        if (strcmp(state, "exit") == 0)
            _exit(7);
        while (strcmp(state, "hang") == 0)
            pause();
        return "the moon is full\nand this line is not shown";
    }
    for (const reknit_policy_buffer *buffer = step->buffers;
         buffer < step->buffers + step->buffer_count; buffer++) {
        size_t elements = 1;
        for (int i = 0; i < buffer->ndim; i++)
            elements *= (size_t)buffer->shape[i];
        if (elements != buffer->elements || strncmp(buffer->name, "plugin.", 7) != 0 ||
            memcmp(buffer->merged, buffer->committed, buffer->bytes) != 0)
            return "a buffer is not as promised";
        memcpy(buffer->merged, buffer->shares[step->share_count - 1], buffer->bytes);
    }
    return NULL;
}

/* Slow enough that a service which did not wait for it would always cut it short. */
static void close_faulty(void *state) {
    usleep(50000);
    printf("closed %s\n", (const char *)state);
    fflush(stdout);
}

const reknit_policy reknit_policy_v1 = {open_faulty, merge_faulty, close_faulty};
