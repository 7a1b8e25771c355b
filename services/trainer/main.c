/* reknit-trainer, and a tour of reknit.h to be read from top to bottom.
 *
 * Nothing here knows how many workers there are, or what to do when one dies. The trainer declares
 * its tensors, then does the work that it is handed. In return it promises one thing: a share's
 * gradients depend only on the declared tensors, the share's samples and the share's seed. */
#include <argp.h>

#include "common/base/basics.h"
#include "reknit.h"
#include "services/trainer/adam.h"
#include "services/trainer/setup.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_BAD_INPUT };

static reknit *job;
static int loss_id;
static struct problem problem;

/* No failure here is another worker's: those are repaired inside reknit_next. */
static bool check(reknit_status status) {
    if (status == REKNIT_MISMATCH)
        return reject(&problem, "%s", reknit_error(job));
    return status == REKNIT_OK || give_up(&problem, "%s", reknit_error(job));
}

/* 1. Declare everything that a step depends on. These tensors are what a checkpoint holds, and what
 * a new worker fetches from its peers. State that is left out would be lost with its worker. */

static bool declare(const struct tensor *tensor, reknit_kind kind, int *id) {
    return check(reknit_declare(job, tensor->name, kind, &tensor->view, id));
}

static bool declare_layer(struct layer *layer) {
    int unused_id;
    for (size_t i = 0; i < layer->parameter_count; i++) {
        struct parameter *parameter = &layer->parameters[i];
        if (!declare(&parameter->value, REKNIT_PARAM, &parameter->id) ||
            !declare(&parameter->first_moment, REKNIT_STATE, &unused_id) ||
            !declare(&parameter->second_moment, REKNIT_STATE, &unused_id))
            return false;
    }
    /* Each share moves batch norm's statistics its own way, and the job's policy merges them. */
    for (size_t i = 0; i < layer->buffer_count; i++)
        if (!declare(&layer->buffers[i], REKNIT_BUFFER, &unused_id))
            return false;
    return true;
}

/* 2. Ask to join. The tensors hold their initial values even if the job is half over: the library
 * then overwrites them before it hands out any work. */

static bool join(struct setup *setup) {
    for (size_t i = 0; i < setup->network.layer_count; i++)
        if (!declare_layer(&setup->network.layers[i]))
            return false;
    uint32_t checksum = dataset_checksum(&setup->dataset);
    if (!check(reknit_declare_metric(job, "loss", &loss_id)) ||
        !check(reknit_describe(job, setup->backend->description)) ||
        !check(reknit_describe_data(job, &checksum, sizeof checksum)))
        return false;
    reknit_status status = reknit_start(job, setup->dataset.train.count);
    if (status == REKNIT_INVALID)
        return reject(&problem, "%s", reknit_error(job));
    return check(status);
}

/* 3. Compute a share. Backward writes each gradient straight into its slot, which saves a copy, and
 * reports it at once, so that it is reduced while the layers before it are still being computed. */

static bool backward(struct network *network, size_t layer_index) {
    struct layer *layer = &network->layers[layer_index];
    for (size_t i = 0; i < layer->parameter_count; i++)
        layer->parameters[i].gradient = reknit_slot(job, layer->parameters[i].id);
    network_backward(network, layer_index);
    for (size_t i = 0; i < layer->parameter_count; i++)
        if (!check(reknit_gradient(job, layer->parameters[i].id, layer->parameters[i].gradient)))
            return false;
    return true;
}

static bool compute(struct setup *setup, const reknit_work *work) {
    struct network *network = &setup->network;
    /* All randomness comes from work->seed, so any worker would drop the same units. */
    network_forward(network, &setup->dataset.train, work->samples, work->sample_count,
                    (float)reknit_number(job, "trainer.dropout"), work->seed);
    for (size_t i = network->layer_count; i-- > 0;)
        if (!backward(network, i))
            return false;
    struct score score;
    return network_score(network, &score, &problem) && check(reknit_log(job, loss_id, score.loss));
}

/* 4. Apply the step. It is committed by now, so this runs once and is never undone, and it runs on
 * every worker, even one that computed no share. The step number comes from the job: a counter of
 * our own would be wrong in a worker that joined late. */

static void update(struct network *network, const reknit_work *work) {
    /* Read every time, because `reknit reload` may have changed it. */
    double learning_rate = reknit_number(job, "trainer.learning_rate");
    if (reknit_number(job, "trainer.decay") == 1)
        learning_rate *= cosine_decay(work->step, work->steps);

    for (size_t i = 0; i < network->layer_count; i++)
        for (size_t j = 0; j < network->layers[i].parameter_count; j++) {
            struct parameter *parameter = &network->layers[i].parameters[j];
            parameter->gradient = reknit_result(job, parameter->id);
            if (parameter->gradient)
                adam_apply(network->backend, parameter, learning_rate, work->step);
        }
}

/* 5. Measure the trained model, for the run's summary.json. */

static bool evaluate(struct setup *setup) {
    struct score score;
    return network_evaluate(&setup->network, &setup->dataset.test, &score, &problem) &&
           check(reknit_summarize(job, "accuracy", score.accuracy)) &&
           check(reknit_summarize(job, "test_loss", score.loss));
}

/* 6. The loop. A step may bring any number of shares, and after a fault the same share again.
 * After a SIGTERM it ends with REKNIT_DONE, once another worker or a checkpoint has the state. */

static bool train(struct setup *setup) {
    reknit_work work;
    while (check(reknit_next(job, setup->backend->stream, -1, &work))) {
        switch (work.what) {
        case REKNIT_COMPUTE:
            if (!compute(setup, &work))
                return false;
            break;
        case REKNIT_UPDATE:
            update(&setup->network, &work);
            break;
        case REKNIT_EVALUATE:
            if (!evaluate(setup))
                return false;
            break;
        case REKNIT_WAIT:
            break;
        case REKNIT_DONE:
            return true;
        }
    }
    return false;
}

static bool run(struct setup *setup) {
    return check(reknit_open(&job)) && setup_create(setup, job, &problem) && join(setup) &&
           train(setup);
}

/* glibc looks this up by name. */
__attribute__((visibility("default"))) const char *argp_program_version =
    "reknit-trainer " REKNIT_RELEASE;

static const struct argp command_line = {
    .doc = "Trains a multi-layer perceptron as one worker of a reknit job.\v"
           "`reknit run JOB.yaml` starts it. It has no options of its own: the job's trainer.* "
           "settings choose the data, the model and the learning rate."};

int main(int argc, char **argv) {
    argp_err_exit_status = EXIT_BAD_INPUT;
    argp_parse(&command_line, argc, argv, 0, NULL, NULL);

    struct setup setup = {0};
    bool done = run(&setup);
    if (!done)
        fprintf(stderr, "reknit-trainer: %s\n", problem.text);
    reknit_close(job); /* first, because the library holds the addresses of our tensors */
    setup_free(&setup);
    if (done)
        return EXIT_DONE;
    return problem.bad_input ? EXIT_BAD_INPUT : EXIT_FAILED;
}
