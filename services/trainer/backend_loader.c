/* The CUDA backend is a module, so that a job on CPUs needs no CUDA library. */
#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "services/trainer/backend.h"

static bool load(struct backend **backend, const char *folder, int device,
                 struct problem *problem) {
    char program[PATH_MAX], path[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        return give_up(problem, "cannot find this program's folder: %s", strerror(errno));
    snprintf(path, sizeof path, "%s/%s/libreknit-trainer-cuda.so", dirname(program), folder);

    /* It stays loaded: the CUDA runtime has threads and exit handlers. */
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    cuda_module_open *open_cuda = module ? dlsym(module, "reknit_trainer_open_cuda") : NULL;
    if (!open_cuda)
        return give_up(
            problem, "cannot load the CUDA module, which needs nvcc to build and cuBLAS to run: %s",
            dlerror());
    return open_cuda(backend, device, problem);
}

struct backend *backend_open_cuda(const char *folder, int device, struct problem *problem) {
    struct backend *backend;
    return load(&backend, folder, device, problem) ? backend : NULL;
}
