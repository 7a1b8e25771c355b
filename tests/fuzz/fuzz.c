#include "tests/fuzz/fuzz.h"

#include <string.h>
#include <sys/mman.h>

#include "common/io/files.h"
#include "common/io/log.h"

/* Being defined here keeps the real ones out, which would complain of nearly every input. */
void log_configure(enum log_format format, const char *source) {
    (void)format;
    (void)source;
}

void log_line(const char *format, ...) {
    (void)format;
}

int file_holding(const void *bytes, size_t byte_count) {
    int descriptor = memfd_create("input", MFD_CLOEXEC);
    assert(descriptor >= 0 && file_write_at(descriptor, bytes, byte_count, 0));
    return descriptor;
}

void assert_one_line(const char *text) {
    assert(*text && !strchr(text, '\n'));
}

#define TENSOR(name_, kind_, dtype_, ...)                                                          \
    PART(Tensor, tensor, .name = (name_), .kind = KIND__##kind_, .dtype = DTYPE_##dtype_,          \
         __VA_ARGS__)
#define VECTOR_OF(elements)                                                                        \
    .n_shape = 1, .shape = &(uint64_t) {                                                           \
        elements                                                                                   \
    }

Model *toy_model(void) {
    static Model *model;
    if (model)
        return model;
    Tensor *tensors[] = {
        [TOY_WEIGHT] = TENSOR("weight", PARAM, F32, VECTOR_OF(64)),
        [TOY_BIAS] = TENSOR("bias", PARAM, BF16, VECTOR_OF(3)),
        [TOY_MEAN] = TENSOR("mean", BUFFER, F32, VECTOR_OF(2)),
        [TOY_LOSS] = TENSOR("loss", METRIC, F64, .n_shape = 0),
    };
    model = wire_copy(
        PART(Model, model, .tensors = tensors, .n_tensors = COUNT_OF(tensors), .samples = 1000));
    return model;
}

const struct settings *toy_settings(void) {
    static struct settings settings;
    assert(settings.steps || settings_parse(&settings, TOY_SETTINGS, &(struct error){""}));
    return &settings;
}
