/* Sums the ranks. With two arguments, the rank that the second names first misbehaves as the first says. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum, neighbours;
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const char *deed = argc > 2 && atoi(argv[2]) == rank ? argv[1] : "";
    if (argc > 2) MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(deed, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
    if (!strcmp(deed, "crash")) raise(SIGKILL);
    if (!strcmp(deed, "wait")) {
        fclose(fopen("waiting", "w"));
        while (access("go", F_OK)) usleep(10000);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Comm_free(&node);
    if (rank == 0) printf("size %d sum %d node %d\n", size, sum, neighbours);
    return MPI_Finalize();
}
