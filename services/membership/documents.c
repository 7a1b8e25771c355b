#include "services/membership/documents.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/chores.h"
#include "common/io/files.h"
#include "common/io/log.h"

struct documents {
    char *directory;
    struct chores *work_queue;
};

struct pending_write {
    char *path, *text;
};

struct documents *documents_open(const char *run_directory, struct error *error) {
    struct chores *work_queue = chores_new(error);
    if (!work_queue)
        return NULL;
    struct documents *documents = allocate(1, sizeof *documents);
    *documents = (struct documents){copy_text(run_directory), work_queue};
    return documents;
}

void documents_close(struct documents *documents) {
    chores_free(documents->work_queue);
    free(documents->directory);
    free(documents);
}

json_t *documents_load(const struct documents *documents, const char *file_name) {
    char *path = file_path(documents->directory, file_name);
    json_t *document = json_load_file(path, 0, NULL);
    free(path);
    return document;
}

static void write_document(void *argument) {
    struct pending_write *write = argument;
    struct error error;
    if (write->text && !file_replace(write->path, write->text, strlen(write->text), &error))
        log_line("%s", error.text);
    free(write->path);
    free(write->text);
    free(write);
}

void documents_store(struct documents *documents, const char *file_name, const json_t *document) {
    struct pending_write *write = allocate(1, sizeof *write);
    *write = (struct pending_write){file_path(documents->directory, file_name),
                                    json_dumps(document, JSON_INDENT(2))};
    chores_add(documents->work_queue, write_document, write);
}
