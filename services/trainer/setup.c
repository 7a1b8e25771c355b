#include "services/trainer/setup.h"

#include <stdlib.h>
#include <sys/param.h>

static bool open_backend(struct setup *setup, reknit *job, struct problem *problem) {
    int device = reknit_device(job);
    setup->backend = device >= 0
                         ? backend_open_cuda("../lib", device, problem)
                         : backend_open_cpu((int)reknit_number(job, "workers.threads"), problem);
    return setup->backend;
}

static bool read_dataset(struct dataset *dataset, reknit *job, uint64_t seed,
                         struct problem *problem) {
    const char *folder = reknit_setting(job, "trainer.data");
    return *folder ? dataset_load(dataset, folder, problem)
                   : dataset_synthesize(dataset, seed, problem);
}

static bool read_widths(struct architecture *architecture, reknit *job,
                        const struct dataset *dataset, struct problem *problem) {
    const char *list = reknit_setting(job, "trainer.hidden");
    size_t layers = 1;
    architecture->widths[0] = dataset->train.features;
    for (const char *next = list; *next; layers++) {
        char *end;
        size_t width = strtoull(next, &end, 10);
        if (width == 0 || width > MAX_WIDTH || layers == MAX_LAYERS)
            return reject(problem, "trainer.hidden is %s, not up to %d widths from 1 to %d", list,
                          MAX_LAYERS - 1, MAX_WIDTH);
        architecture->widths[layers] = width;
        next = end + (*end == ',');
    }
    architecture->widths[layers] = dataset->classes;
    architecture->layer_count = layers;
    return true;
}

/* CUDA loads a kernel when it is first used, which can block behind a collective that is waiting
 * for this very worker. cuBLAS chooses kernels by shape, so each size of share is tried: those of a
 * full batch and of an epoch's last, which joins the one before if it would leave a share empty. */
static void rehearse(struct network *network, size_t samples, size_t batch_size, size_t shares) {
    size_t rest = samples % batch_size;
    const size_t batches[] = {batch_size, rest < shares ? batch_size + rest : rest};
    for (size_t i = 0; i < 2; i++)
        for (size_t rows = batches[i] / shares; rows <= howmany(batches[i], shares); rows++)
            network_rehearse(network, MIN(rows, network->max_rows));
}

static bool build_network(struct setup *setup, reknit *job, uint64_t seed,
                          struct problem *problem) {
    size_t samples = setup->dataset.train.count;
    size_t batch_size = (size_t)reknit_number(job, "batch.size");
    size_t shares = (size_t)reknit_number(job, "batch.shares");
    size_t largest_share = MIN(2 * howmany(batch_size, shares) + 1, samples);
    if (largest_share > MAX_ROWS)
        return reject(problem, "batch.size is too large: a share may have %zu samples, over %d",
                      largest_share, MAX_ROWS);

    struct architecture architecture = {.max_rows = largest_share};
    if (!read_widths(&architecture, job, &setup->dataset, problem) ||
        !network_create(&setup->network, setup->backend, &architecture, problem))
        return false;
    rehearse(&setup->network, samples, batch_size, shares);
    return network_initialize(&setup->network, seed, problem);
}

bool setup_create(struct setup *setup, reknit *job, struct problem *problem) {
    *setup = (struct setup){0};
    /* From the text, because a double cannot hold every seed. */
    uint64_t seed = strtoull(reknit_setting(job, "seed"), NULL, 10);
    return open_backend(setup, job, problem) && read_dataset(&setup->dataset, job, seed, problem) &&
           build_network(setup, job, seed, problem);
}

void setup_free(struct setup *setup) {
    network_free(&setup->network);
    dataset_free(&setup->dataset);
    if (setup->backend)
        setup->backend->close(setup->backend);
}
