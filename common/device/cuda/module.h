/* The one symbol that libreknit-cuda.so exports. */
#ifndef REKNIT_DEVICE_CUDA_MODULE_H
#define REKNIT_DEVICE_CUDA_MODULE_H

#include "common/device/device.h"

/* As device_open_cuda. */
typedef struct device *cuda_module_open(const char *uuid, unsigned ordinal, struct error *error);

__attribute__((visibility("default"))) cuda_module_open reknit_cuda_open;

#endif
