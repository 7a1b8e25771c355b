/* Opening and closing a worker, its settings and its errors. */
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "common/io/fault_point.h"
#include "common/io/lifeline.h"
#include "common/io/log.h"
#include "services/worker/agent.h"
#include "services/worker/gpu.h"
#include "services/worker/sigterm.h"

reknit_status session_refuse(reknit *job, reknit_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(job->error.text, sizeof job->error.text, format, arguments);
    va_end(arguments);
    return status;
}

const char *reknit_version(void) {
    return REKNIT_RELEASE;
}

const char *reknit_error(const reknit *job) {
    return job ? job->error.text : "there is no job";
}

static void close_device(reknit *job) {
    if (job->queue)
        job->queue->ops->free(job->queue);
    if (job->device)
        job->device->ops->close(job->device);
    job->queue = NULL;
}

bool session_open_device(reknit *job, struct error *error) {
    const struct settings *settings = &job->assignment.settings;
    close_device(job);
    job->device = settings->device == DEVICE_CUDA ? device_open_cuda(NULL, job->ordinal, error)
                                                  : device_open_host(settings->workers.threads);
    if (job->device)
        job->queue = job->device->ops->queue_new(job->device, error);
    return job->queue;
}

/* 0 if it is not set. */
static uint64_t get_decimal_variable(const char *name) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

reknit_status reknit_open(reknit **opened) {
    reknit *job = *opened = allocate(1, sizeof *job);
    job->process = getpid();
    model__init(&job->model);
    job->ids_by_address = json_object();
    pthread_mutex_init(&job->lock, NULL);
    pthread_mutex_init(&job->share_lock, NULL);
    pthread_cond_init(&job->changed, NULL);

    const char *settings = getenv(ENV_SETTINGS);
    const char *channel = getenv(ENV_CHANNEL);
    const char *name = getenv(ENV_WORKER);
    const char *ordinal = getenv(ENV_ORDINAL);
    if (!settings || !channel || !name || !ordinal)
        return session_refuse(job, REKNIT_INVALID,
                              "start this program with: reknit run JOB.yaml -- COMMAND");
    job->id = random_id();
    SET_TEXT(job->name, name);
    job->ordinal = (unsigned)strtoul(ordinal, NULL, 10);
    job->attempt = get_decimal_variable(ENV_ATTEMPT);
    job->host_worker_count = (uint32_t)get_decimal_variable(ENV_HOST_WORKER_COUNT);
    if (!fault_points_open(name, &job->error) ||
        !settings_parse(&job->assignment.settings, settings, &job->error) ||
        !session_open_device(job, &job->error))
        return REKNIT_FAILED;
    log_configure(job->assignment.settings.log.format, job->name);
    job->assignment.settings.named = get_decimal_variable(ENV_NAMED);
    job->agent = agent_start(job, channel, &job->error);
    return job->agent ? REKNIT_OK : REKNIT_FAILED;
}

int reknit_device(const reknit *job) {
    return job->device ? job->device->index : -1;
}

const char *reknit_setting(reknit *job, const char *key) {
    return key && settings_format(&job->assignment.settings, key, job->setting, sizeof job->setting)
               ? job->setting
               : NULL;
}

double reknit_number(reknit *job, const char *key) {
    const char *text = reknit_setting(job, key);
    if (!text)
        return NAN;
    /* The trainer may have chosen a locale that writes a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    char *end = NULL;
    double number = strtod_l(text, &end, plain);
    freelocale(plain);
    return end > text && !*end ? number : NAN;
}

void reknit_close(reknit *job) {
    /* A forked child shares the agent's epoll instance, and must not tidy it away. */
    if (!job || job->process != getpid())
        return;
    sigterm_remove_handler(job);
    if (job->agent)
        agent_stop(job->agent);
    /* A thread that is stuck inside NCCL still uses the job, which is left to the process's end. */
    if (!gpu_free(job->gpu))
        return;
    if (job->agent)
        agent_free(job->agent);
    worker_free(job->core);
    session_release_memory(job);
    close_device(job);
    pthread_cond_destroy(&job->changed);
    pthread_mutex_destroy(&job->share_lock);
    pthread_mutex_destroy(&job->lock);
    free(job);
}
