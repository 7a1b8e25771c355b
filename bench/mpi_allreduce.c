/* Open MPI's side of the allreduce suites:
 *
 *     mpirun -n RANKS mpi-allreduce BYTES SHARES f32|bf16 STEPS flat|by-hosts
 *
 * Prints the median step in milliseconds, or exits 1 if a sum is wrong. */
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARM_UP_STEPS = 1, MOST_SHARES = 8, PAGE_BYTES = 4096, BF16_SHIFT = 16 };
/* So that every partial sum is exact: in bf16, with up to eight shares in all. */
enum { F32_PERIOD = 4093, BF16_PERIOD = 23 };

static int rank, ranks, shares, count;
static bool is_bf16;
static MPI_Op sum = MPI_SUM;
static MPI_Datatype type = MPI_FLOAT;
static MPI_Comm host = MPI_COMM_NULL, leaders = MPI_COMM_NULL;
static void *gradients[MOST_SHARES], *total;

union word {
    float value;
    uint32_t bits;
};

static float widen(uint16_t bits) {
    return (union word){.bits = (uint32_t)bits << BF16_SHIFT}.value;
}

static uint16_t narrow(float value) {
    uint32_t bits = (union word){.value = value}.bits;
    return (uint16_t)((bits + 0x7fff + (bits >> BF16_SHIFT & 1)) >> BF16_SHIFT);
}

static void add(void *to, const void *first, const void *second, int elements) {
    for (int i = 0; is_bf16 && i < elements; i++)
        ((uint16_t *)to)[i] =
            narrow(widen(((const uint16_t *)first)[i]) + widen(((const uint16_t *)second)[i]));
    for (int i = 0; !is_bf16 && i < elements; i++)
        ((float *)to)[i] = ((const float *)first)[i] + ((const float *)second)[i];
}

/* MPI has no bf16 of its own. */
static void sum_bf16(void *from, void *to, int *elements, MPI_Datatype *unused) {
    (void)unused;
    add(to, to, from, *elements);
}

/* One rank of each host talks to the others. Open MPI 4.1's own way, coll/han, crashes in place. */
static void allreduce_by_hosts(void) {
    bool leads = leaders != MPI_COMM_NULL;
    MPI_Reduce(leads ? MPI_IN_PLACE : total, total, count, type, sum, 0, host);
    if (leads)
        MPI_Allreduce(MPI_IN_PLACE, total, count, type, sum, leaders);
    MPI_Bcast(total, count, type, 0, host);
}

static void split_by_hosts(void) {
    int rank_on_host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank_on_host);
    MPI_Comm_split(MPI_COMM_WORLD, rank_on_host == 0 ? 0 : MPI_UNDEFINED, rank, &leaders);
}

static void step(void) {
    for (int share = 1; share < shares; share++)
        add(total, share == 1 ? gradients[0] : total, gradients[share], count);
    if (host == MPI_COMM_NULL)
        MPI_Allreduce(MPI_IN_PLACE, total, count, type, sum, MPI_COMM_WORLD);
    else
        allreduce_by_hosts();
}

static _Noreturn void give_up(const char *reason) {
    fprintf(stderr, "mpi-allreduce: %s\n", reason);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

static void fill(void *gradient, int base) {
    for (int i = 0; is_bf16 && i < count; i++)
        ((uint16_t *)gradient)[i] = narrow((float)(base + i % BF16_PERIOD));
    for (int i = 0; !is_bf16 && i < count; i++)
        ((float *)gradient)[i] = (float)(base + i % F32_PERIOD);
}

static void verify_a_step(void) {
    for (int share = 0; share < shares; share++)
        fill(gradients[share], rank * shares + share + 1);
    step();
    int all = ranks * shares, base = all * (all + 1) / 2, wrong = 0;
    for (int i = 0; is_bf16 && i < count; i++)
        wrong |= widen(((uint16_t *)total)[i]) != (float)(base + all * (i % BF16_PERIOD));
    for (int i = 0; !is_bf16 && i < count; i++)
        wrong |= ((float *)total)[i] != (float)(base + all * (i % F32_PERIOD));
    if (wrong)
        give_up("a sum is wrong");
}

static int ascending(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

static void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, PAGE_BYTES, bytes) != 0)
        give_up("out of memory");
    return memory;
}

/* From the end of one step to the end of the next. */
static double median_ms(int steps) {
    double *seconds = allocate(steps * sizeof *seconds), ended = 0;
    for (int i = -WARM_UP_STEPS; i < steps; i++) {
        double began = ended;
        step();
        ended = MPI_Wtime();
        if (i >= 0)
            seconds[i] = ended - began;
    }
    qsort(seconds, steps, sizeof *seconds, ascending);
    double median = (seconds[(steps - 1) / 2] + seconds[steps / 2]) / 2;
    free(seconds);
    return 1e3 * median;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    shares = argc == 6 ? (int)strtol(argv[2], NULL, 10) : 0;
    int steps = argc == 6 ? (int)strtol(argv[4], NULL, 10) : 0;
    if (shares < 1 || shares > MOST_SHARES || steps < 1)
        give_up("usage: mpi-allreduce BYTES SHARES f32|bf16 STEPS flat|by-hosts");
    size_t bytes = strtoull(argv[1], NULL, 10);
    is_bf16 = strcmp(argv[3], "bf16") == 0;
    count = (int)(bytes / (is_bf16 ? sizeof(uint16_t) : sizeof(float)));
    if (is_bf16) {
        type = MPI_UINT16_T;
        MPI_Op_create(sum_bf16, true, &sum);
    }
    if (strcmp(argv[5], "by-hosts") == 0)
        split_by_hosts();
    for (int share = 0; share < shares; share++)
        gradients[share] = allocate(bytes);
    total = shares == 1 ? gradients[0] : allocate(bytes);

    verify_a_step();
    double ms = median_ms(steps);
    verify_a_step();
    if (rank == 0)
        printf("%.5g\n", ms);
    MPI_Finalize();
    return EXIT_SUCCESS;
}
