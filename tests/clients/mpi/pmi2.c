/* Uses PMI-2 through Slurm's client library: each rank reads what its neighbours have put. */
#include <assert.h>
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    int spawned, size, rank, application, length, found, place, places;
    char job[64], key[64], own[64], other[1024], left[64], right[64], mapping[1024];
    assert(PMI2_Init(&spawned, &size, &rank, &application) == PMI2_SUCCESS);
    assert(PMI2_Job_GetId(job, sizeof job) == PMI2_SUCCESS);
    assert(PMI2_Info_GetJobAttr("PMI_process_mapping", mapping, sizeof mapping, &found) == PMI2_SUCCESS && found);

    snprintf(key, sizeof key, "key%d", rank);
    snprintf(own, sizeof own, "a;b=%d", rank);
    assert(PMI2_KVS_Put(key, own) == PMI2_SUCCESS && PMI2_KVS_Fence() == PMI2_SUCCESS);
    snprintf(key, sizeof key, "key%d", (rank + 1) % size);
    assert(PMI2_KVS_Get(job, PMI2_ID_NULL, key, other, sizeof other, &length) == PMI2_SUCCESS);
    printf("%d %s %s", rank, mapping, other);

    snprintf(own, sizeof own, "r%d", rank);
    if (atoi(getenv("SLURM_LOCALID")) == 0) assert(PMI2_Info_PutNodeAttr("leader", own) == PMI2_SUCCESS);
    assert(PMI2_Info_GetNodeAttr("leader", other, sizeof other, &found, 1) == PMI2_SUCCESS && found);
    assert(PMIX_Ring(own, &place, &places, left, right, sizeof left) == PMI2_SUCCESS);
    printf(" %s %s %s\n", other, left, right);
    return PMI2_Finalize();
}
