#include <math.h>

#include "tests/trainers/probe/probe.h"

#define REFUSED(call) EXPECT((call) == REKNIT_INVALID && *reknit_error(job))

enum { NO_SUCH_ID = 1000 };

static float value;
static const reknit_tensor scalar = {.data = &value, .dtype = REKNIT_F32};
static int parameter_id, metric_id;

static reknit_status declare_parameter(const char *name, reknit_tensor tensor) {
    return reknit_declare(job, name, REKNIT_PARAM, &tensor, &parameter_id);
}

void misuse_before_start(void) {
    EXPECT(declare_parameter("misused", scalar) == REKNIT_OK);
    EXPECT(reknit_declare_metric(job, "misused_metric", &metric_id) == REKNIT_OK);

    REFUSED(declare_parameter(NULL, scalar));
    REFUSED(declare_parameter("", scalar));
    REFUSED(declare_parameter("no_memory", (reknit_tensor){.dtype = REKNIT_F32}));
    REFUSED(declare_parameter("integer", (reknit_tensor){.data = &value, .dtype = REKNIT_I32}));
    REFUSED(declare_parameter("no_type", (reknit_tensor){.data = &value, .dtype = 99}));
    REFUSED(declare_parameter("deep", (reknit_tensor){.data = &value, .ndim = 9}));
    REFUSED(declare_parameter("shallow", (reknit_tensor){.data = &value, .ndim = -1}));
    REFUSED(
        declare_parameter("negative", (reknit_tensor){.data = &value, .ndim = 1, .shape = {-1}}));
    REFUSED(declare_parameter("tied_unlike", (reknit_tensor){.data = &value, .dtype = REKNIT_F16}));
    REFUSED(reknit_declare(job, "no_kind", 99, &scalar, NULL));
    REFUSED(reknit_declare(job, "no_tensor", REKNIT_STATE, NULL, NULL));
    REFUSED(reknit_declare_metric(job, NULL, NULL));
    REFUSED(reknit_next(job, NULL, 0, &(reknit_work){0}));
    REFUSED(reknit_gradient(job, parameter_id, &value));
    EXPECT(!reknit_setting(job, "no.such.key") && isnan(reknit_number(job, "name")));
}

static void misuse_share(void) {
    REFUSED(reknit_weigh(job, -1));
    REFUSED(reknit_weigh(job, NAN));
    REFUSED(reknit_gradient(job, -1, &value));
    REFUSED(reknit_gradient(job, NO_SUCH_ID, &value));
    REFUSED(reknit_gradient(job, metric_id, &value));
    REFUSED(reknit_gradients(job, 2, (int[]){parameter_id, NO_SUCH_ID},
                             (reknit_tensor[]){scalar, scalar}));
    REFUSED(reknit_gradients(job, 1, &parameter_id,
                             &(reknit_tensor){.data = &value, .dtype = REKNIT_F16}));
    REFUSED(reknit_log(job, parameter_id, 1));
    EXPECT(!reknit_slot(job, metric_id) && !reknit_slot(job, NO_SUCH_ID));
    EXPECT(!reknit_result(job, parameter_id));

    EXPECT(reknit_gradient(job, parameter_id, &value) == REKNIT_OK);
    REFUSED(reknit_weigh(job, 1));
}

static void misuse_between_shares(void) {
    REFUSED(reknit_weigh(job, 1));
    REFUSED(reknit_gradient(job, parameter_id, &value));
    REFUSED(reknit_log(job, metric_id, 1));
    REFUSED(reknit_more_passes(job, true));
    REFUSED(reknit_abandon(job));
    EXPECT(!reknit_slot(job, parameter_id) && !reknit_result(job, NO_SUCH_ID));
    EXPECT(isnan(reknit_metric(job, metric_id)));
}

void misuse_during(const reknit_work *work) {
    REFUSED(declare_parameter("late", scalar));
    REFUSED(reknit_describe(job, "late"));
    REFUSED(reknit_describe_data(job, "late", 4));
    REFUSED(reknit_start(job, 0));
    REFUSED(reknit_ignore(job, parameter_id));
    REFUSED(reknit_rebind(job, parameter_id, NULL));
    REFUSED(reknit_summarize(job, work->what == REKNIT_COMPUTE ? "early" : NULL, 1));
    if (work->what == REKNIT_COMPUTE)
        misuse_share();
    else
        misuse_between_shares();
}
