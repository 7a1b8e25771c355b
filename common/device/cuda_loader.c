/* CUDA lives in a module of its own, so that a job on CPUs needs none of its libraries. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/device/cuda/module.h"

#define MODULE_NAME "libreknit-cuda.so"

/* The folder of the program or library that this code was linked into. A runpath would not do:
 * under a sanitizer, dlopen is called from the sanitizer's library and searches that one's. */
static void find_own_folder(char folder[PATH_MAX]) {
    Dl_info symbol;
    struct link_map *object = NULL;
    dladdr1((void *)find_own_folder, &symbol, (void **)&object, RTLD_DL_LINKMAP);
    bool is_library = object && object->l_name[0];
    if (!realpath(is_library ? object->l_name : "/proc/self/exe", folder))
        folder[0] = '\0';
    char *slash = strrchr(folder, '/');
    if (slash)
        *slash = '\0';
}

/* The module is never unloaded: CUDA keeps threads and exit handlers in it. */
static void *load_module(struct error *error) {
    static const char *const places[] = {".", "../lib", "../../lib"};
    char folder[PATH_MAX], path[PATH_MAX];
    find_own_folder(folder);
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        snprintf(path, sizeof path, "%s/%s/" MODULE_NAME, folder, places[i]);
        if (access(path, F_OK) != 0)
            continue;
        void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (!module)
            error_set(error, "cannot load the CUDA module: %s", dlerror());
        return module;
    }
    error_set(error, "this build has no CUDA module (" MODULE_NAME "): build where nvcc is found");
    return NULL;
}

struct device *device_open_cuda(const char *uuid, unsigned ordinal, struct error *error) {
    void *module = load_module(error);
    if (!module)
        return NULL;
    cuda_module_open *open_device = (cuda_module_open *)dlsym(module, "reknit_cuda_open");
    if (!open_device) {
        error_set(error, "cannot use the CUDA module: %s", dlerror());
        return NULL;
    }
    return open_device(uuid, ordinal, error);
}
