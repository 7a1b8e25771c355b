/* Ends a job whose parameters are no longer finite. A worker reports that in place of a snapshot,
 * so no checkpoint holds such a state. */
#include <inttypes.h>

#include "common/base/text.h"
#include "services/membership/internal.h"

bool non_finite_handle_report(struct membership *m, const NonFinite *report) {
    if (report->tensor >= m->model->n_tensors)
        return false;
    const char *tensor_name = m->model->tensors[report->tensor]->name;
    const char *worker_name = roster_worker_name(m, report->worker);
    membership_record(m, "non_finite", "{sI ss ss}", "step", (json_int_t)m->position.step, "worker",
                      worker_name, "tensor", tensor_name);
    struct error reason;
    error_set(&reason, "the parameters are not finite: after step %" PRIu64 ", %s on %s holds %s",
              m->position.step, tensor_name, worker_name, report->has_nan ? "NaN" : "infinity");
    const struct image_label *checkpoint = checkpoint_get_best(m);
    if (checkpoint)
        text_append(reason.text, sizeof reason.text, "; the newest checkpoint is of step %" PRIu64,
                    checkpoint->stamp.step);
    m->is_state_invalid = true;
    membership_end(m, OUTCOME__FAILED, reason.text);
    return true;
}
