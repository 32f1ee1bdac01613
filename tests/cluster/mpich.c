/* An ordinary MPI program. With an argument, its last rank aborts with that code. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 100000 };

int main(int argc, char **argv) {
    static long values[COUNT];
    int rank, size, neighbours, length, found, *program, wrong = 0;
    char host[MPI_MAX_PROCESSOR_NAME];
    MPI_Comm local;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == size - 1)
        MPI_Abort(MPI_COMM_WORLD, atoi(argv[1]));

    for (long at = 0; at < COUNT; at++)
        values[at] = at * (rank + 1);
    MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (long at = 0; at < COUNT; at++)
        wrong += values[at] != at * size * (size + 1) / 2;

    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
    MPI_Comm_size(local, &neighbours);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &program, &found);
    MPI_Get_processor_name(host, &length);
    printf("rank %d/%d of program %d is one of %d on %s, %d wrong\n", rank, size, found ? *program : -1,
           neighbours, host, wrong);
    MPI_Comm_free(&local);
    return MPI_Finalize();
}
