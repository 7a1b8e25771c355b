/* The trainer's calls for extras. */
#include "services/worker/extras.h"

#include "services/worker/session.h"

/* Two tensors of one name would make every checkpoint fail. */
static bool claim_name(reknit *job, const char *name) {
    json_t *names = job->extras->names;
    if (!job->extras->saved.count) {
        json_object_clear(names);
        for (size_t i = 0; i < job->model.n_tensors; i++) {
            const Tensor *tensor = job->model.tensors[i];
            json_object_set(names, tensor->name, json_null());
            for (size_t j = 0; j < tensor->n_aliases; j++)
                json_object_set(names, tensor->aliases[j], json_null());
        }
    }
    return !json_object_get(names, name) && json_object_set(names, name, json_null()) == 0;
}

reknit_status reknit_put_extra(reknit *job, const char *name, const reknit_tensor *given) {
    if ((job->errand != ERRAND_SAVE && job->errand != ERRAND_SAVE_AFTER_LOAD) || !name || !given)
        return session_refuse(job, REKNIT_INVALID, "put a named tensor, in REKNIT_SAVE");
    Tensor *tensor = tensor_from_given(name, KIND__STATE, given, &job->error);
    if (!tensor)
        return REKNIT_INVALID;
    if (tensor->n_strides || (!given->data && tensor_bytes(tensor))) {
        wire_free(tensor);
        return session_refuse(job, REKNIT_INVALID, "%s has no row-major memory", name);
    }
    if (!claim_name(job, name)) {
        wire_free(tensor);
        return session_refuse(job, REKNIT_INVALID, "%s is declared, or has been put already", name);
    }
    extra_list_add(&job->extras->saved, tensor, given->data);
    return REKNIT_OK;
}

const char *reknit_get_extra(reknit *job, size_t index, reknit_tensor *tensor) {
    if (job->errand != ERRAND_LOAD || index >= job->extras->loaded.count)
        return NULL;
    const struct extra *extra = &job->extras->loaded.items[index];
    *tensor = tensor_as_given(extra->tensor, NULL, (void *)extra->data);
    return extra->tensor->name;
}

uint64_t reknit_get_resumed_step(const reknit *job) {
    return job->errand == ERRAND_LOAD && job->assignment.is_resume ? job->task.stamp.step : 0;
}
