/* Times plain MPI for the comparison, by the method and protocol that worker.rs describes. */

#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum operation { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, SEND_RECV, BROADCAST, OPERATIONS };

static const char *const NAMES[OPERATIONS] = {"all_reduce", "reduce_scatter", "all_gather",
                                              "send_recv", "broadcast"};

static int rank, size;

static void fail(const char *cause, const char *spec) {
    fprintf(stderr, "%s: %s\n", spec, cause);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static float value(int of, long at) { return (float)((at + 7 * of) % 31); }

static float sum(long at) {
    float total = 0;
    for (int of = 0; of < size; of++) total += value(of, at);
    return total;
}

static float expected(enum operation operation, long part, long at) {
    switch (operation) {
    case ALL_REDUCE: return sum(at);
    case REDUCE_SCATTER: return sum(rank * part + at);
    case ALL_GATHER: return value((int)(at / part), at % part);
    case SEND_RECV: return value((rank + size - 1) % size, at);
    default: return value(0, at);
    }
}

static void call(enum operation operation, float *out, const float *in, int count, int part) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (operation) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, out, count, MPI_FLOAT, MPI_SUM, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_GATHER: MPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, world); break;
    case SEND_RECV:
        MPI_Sendrecv(in, count, MPI_FLOAT, (rank + 1) % size, 0, out, count, MPI_FLOAT,
                     (rank + size - 1) % size, 0, world, MPI_STATUS_IGNORE);
        break;
    default: MPI_Bcast(out, count, MPI_FLOAT, 0, world);
    }
}

/* The probe of placement.rs, or NULL for a job that has none. */
static volatile long *probe;

static double round_trip(void) {
    static long count;
    double least = 1;
    for (int batch = 0; probe && batch < 5; batch++) {
        double start = MPI_Wtime();
        for (int trip = 0; trip < 200; trip++) {
            count++;
            while (probe[16 * (1 - rank)] + 1 < count + rank) continue;
            probe[16 * rank] = count;
        }
        double each = (MPI_Wtime() - start) / 200;
        if (each < least) least = each;
    }
    return least;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Prints the median of the slowest rank's times, and the round trips before and after. */
static void report(const char *spec, double *times, int samples, double before, double after) {
    MPI_Allreduce(MPI_IN_PLACE, times, samples, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, samples, sizeof *times, ascending);
    if (rank == 0 && probe) printf("%s %e %e %e\n", spec, times[samples / 2], before, after);
    else if (rank == 0) printf("%s %e\n", spec, times[samples / 2]);
}

/* The program "pending" of messages/mod.rs: rank 0 starts all its receives, and then rank 1 sends. */
static void measure_pending(const char *spec, int count, int samples) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Request *requests = malloc(count * sizeof *requests);
    long *values = malloc(count * sizeof *values);
    double times[samples];
    double before = round_trip();
    for (int sample = 0; sample < samples; sample++) {
        for (int i = 0; i < count; i++) values[i] = rank == 1 ? i : -1;
        MPI_Barrier(world);
        double start = MPI_Wtime();
        if (rank == 0) {
            for (int i = 0; i < count; i++) MPI_Irecv(&values[i], 1, MPI_LONG, 1, 0, world, &requests[i]);
            MPI_Barrier(world);
            for (int i = 0; i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        } else {
            MPI_Barrier(world);
            for (int i = 0; i < count; i++) MPI_Send(&values[i], 1, MPI_LONG, 0, 0, world);
        }
        times[sample] = (MPI_Wtime() - start) / count;
        MPI_Barrier(world);
        for (int i = 0; i < count; i++)
            if (values[i] != i) fail("a wrong message", spec);
    }
    report(spec, times, samples, before, round_trip());
    free(values);
    free(requests);
}

static void measure(const char *spec) {
    char name[32];
    long bytes;
    int calls, samples;
    enum operation operation = 0;
    if (sscanf(spec, "pending::%ld:%d:%d", &bytes, &calls, &samples) == 3) {
        measure_pending(spec, calls, samples);
        return;
    }
    if (sscanf(spec, "%31[^:]:f32:%ld:%d:%d", name, &bytes, &calls, &samples) != 4)
        fail("not a case", spec);
    while (operation < OPERATIONS && strcmp(NAMES[operation], name) != 0) operation++;
    if (operation == OPERATIONS) fail("no such operation", spec);

    long count = bytes / 4, part = (count + size - 1) / size;
    long given = operation == REDUCE_SCATTER ? part * size : operation == ALL_GATHER ? part : count;
    long got = operation == REDUCE_SCATTER ? part : operation == ALL_GATHER ? part * size : count;
    int in_place = operation == ALL_REDUCE || operation == BROADCAST;
    float *fresh = malloc(4 * given), *outs[calls], *ins[calls];
    double times[samples];
    for (long at = 0; at < given; at++) fresh[at] = value(rank, at);
    for (int i = 0; i < calls; i++) {
        outs[i] = calloc(got, 4);
        ins[i] = in_place ? outs[i] : malloc(4 * given);
    }

    double before = round_trip();
    for (int sample = 0; sample < samples; sample++) {
        for (int i = 0; i < calls; i++) memcpy(ins[i], fresh, 4 * given);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < calls; i++) call(operation, outs[i], ins[i], (int)count, (int)part);
        times[sample] = (MPI_Wtime() - start) / calls;
    }
    double after = round_trip();

    for (int i = 0; i < calls; i++) {
        for (long at = 0; at < got; at++)
            if (outs[i][at] != expected(operation, part, at)) fail("a wrong result", spec);
        if (!in_place) free(ins[i]);
        free(outs[i]);
    }
    free(fresh);
    report(spec, times, samples, before, after);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    char line[128];
    if (!getenv("COMPARE_FOLDER") || chdir(getenv("COMPARE_FOLDER"))) fail("no folder", "start");
    int file = open("probe", O_RDWR);
    if (file >= 0) probe = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    snprintf(line, sizeof line, "%d", rank);
    FILE *cases = fopen(line, "r");
    if (probe == MAP_FAILED || !cases) fail("no probe or no pipe", "start");
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) puts("ready");
    while (fscanf(cases, "%127s", line) == 1) measure(line);
    return MPI_Finalize();
}
