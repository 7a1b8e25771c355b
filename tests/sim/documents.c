/* Membership's JSON files in the simulated run directory. */
#include "tests/sim/sim.h"

static json_t *documents; /* by file name */

json_t *documents_load(void *process, const char *file_name) {
    (void)process;
    return json_deep_copy(json_object_get(documents, file_name));
}

void documents_store(void *process, const char *file_name, const json_t *document) {
    if (!documents)
        documents = json_object();
    if (take_effect(process))
        json_object_set_new(documents, file_name, json_deep_copy(document));
}

void documents_clear(void) {
    json_decref(documents);
    documents = NULL;
}
