/* Stands in for libnvidia-ml.so.1. Its GPUs are files in the directory that NVML_STAND_IN names:
 * each `GPU.FIGURE` holds one number, which a test or a job writes and reads. Calls that change a
 * clock, and each start of the library, are appended to `calls`.
 *
 * NVML's order, the minors and the bus order of the three GPUs all differ. With `2.mig`, the last
 * one is split into two instances. */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, LOST = 15 };
enum { GPUS = 3, INSTANCES = 2, GRAPHICS = 0, CRITICAL_XID = 8 };

typedef uintptr_t Device; /* A GPU's index plus one. Those past GPUS are the instances. */
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
typedef struct { char old_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; uint64_t time; unsigned sm, memory, encoder, decoder; } Sample;
typedef struct { Device device; uint64_t type, data; unsigned gpu_instance, compute_instance; } Event;

static const unsigned MINORS[GPUS] = {2, 0, 1}, BUSES[GPUS] = {0x40, 0x80, 0x10};
static const unsigned MEMORY_CLOCKS[] = {2400, 1600, 400};

static const char *path(Device device, const char *figure) {
    static __thread char text[4096];
    snprintf(text, sizeof text, "%s/%d.%s", getenv("NVML_STAND_IN"), (int)device - 1, figure);
    return text;
}

static uint64_t get(Device device, const char *figure, unsigned long long value) {
    FILE *file = fopen(path(device, figure), "r");
    if (file) {
        (void)!fscanf(file, "%llu", &value);
        fclose(file);
    }
    return value;
}

static void note(const char *format, ...) {
    char name[4096];
    va_list arguments;
    snprintf(name, sizeof name, "%s/calls", getenv("NVML_STAND_IN"));
    FILE *file = fopen(name, "a");
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fclose(file);
}

#define ANSWER(device, statement) \
    if (get(device, "lost", 0)) return LOST; \
    statement; \
    return OK

int nvmlInit_v2(void) { note("init\n"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) { ANSWER(index + 1, *device = index + 1); }
int nvmlDeviceGetMinorNumber(Device device, unsigned *minor) { ANSWER(device, *minor = MINORS[device - 1]); }
int nvmlDeviceGetCpuAffinity(Device device, unsigned size, unsigned long *mask) { ANSWER(device, mask[0] = 1); }
int nvmlDeviceGetPciInfo_v3(Device device, Pci *pci) { ANSWER(device, *pci = (Pci){.bus = BUSES[device - 1]}); }
int nvmlDeviceGetMigMode(Device device, unsigned *now, unsigned *next) { ANSWER(device, *now = *next = get(device, "mig", 0)); }
int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) { ANSWER(device, *count = 7); }

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned index, Device *instance) {
    *instance = GPUS + 1 + index;
    return index < INSTANCES ? OK : NOT_FOUND;
}

int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    ANSWER(device, snprintf(text, size, "%s-%d", device > GPUS ? "MIG" : "GPU", (int)device - 1));
}

int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    ANSWER(device, snprintf(text, size, "Test %s%s", device == 1 ? "Small" : "Big", device > GPUS ? " MIG 1g.5gb" : ""));
}

int nvmlDeviceGetMemoryInfo_v2(Device device, Memory *memory) {
    ANSWER(device, *memory = ((Memory){.total = 16ull << 30, .used = get(device, "mb", 0) << 20}));
}

int nvmlDeviceGetUtilizationRates(Device device, unsigned *rates) {
    if (device > GPUS) return UNSUPPORTED;
    ANSWER(device, rates[0] = get(device, "percent", 0));
}

/* Each draws 100 W. */
int nvmlDeviceGetTotalEnergyConsumption(Device device, uint64_t *millijoules) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    ANSWER(device, *millijoules = now.tv_sec * 100000ull + now.tv_nsec / 10000);
}

/* The process `GPU.pid` has half of the GPU's load, and one that is nobody's has the rest. */
int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    *count = 2;
    if (!processes) return TOO_SMALL;
    for (int i = 0; i < 2; i++) processes[i] = (Process){i ? 1 : get(device, "pid", 1), get(device, "mb", 0) << 19};
    return OK;
}

int nvmlDeviceGetProcessUtilization(Device device, Sample *samples, unsigned *count, uint64_t since) {
    *count = 2;
    if (!samples) return TOO_SMALL;
    for (int i = 0; i < 2; i++) samples[i] = (Sample){i ? 1 : get(device, "pid", 1), since + 1, get(device, "percent", 0) / 2};
    return OK;
}

int nvmlDeviceGetSupportedMemoryClocks(Device device, unsigned *count, unsigned *clocks) {
    *count = 3;
    ANSWER(device, memcpy(clocks, MEMORY_CLOCKS, sizeof MEMORY_CLOCKS));
}

/* Down to 200 MHz in steps of 10: 201 of them at the highest memory clock, and one at the lowest. */
int nvmlDeviceGetSupportedGraphicsClocks(Device device, unsigned memory, unsigned *count, unsigned *clocks) {
    unsigned room = *count;
    *count = (memory - 400) / 10 + 1;
    for (unsigned i = 0; i < *count && i < room; i++) clocks[i] = memory - 200 - 10 * i;
    return room < *count ? TOO_SMALL : OK;
}

int nvmlDeviceGetClockInfo(Device device, int kind, unsigned *mhz) {
    ANSWER(device, *mhz = kind == GRAPHICS ? get(device, "graphics", 1755) : get(device, "memory", 2400));
}

/* Zero resets it. */
static int lock(Device device, const char *clock, unsigned mhz) {
    if (get(device, "refuses", 0)) return NO_PERMISSION;
    note("%d %s %u\n", (int)device - 1, clock, mhz);
    if (!mhz) return unlink(path(device, clock)), OK;
    FILE *file = fopen(path(device, clock), "w");
    fprintf(file, "%u\n", mhz);
    return fclose(file), OK;
}

int nvmlDeviceSetGpuLockedClocks(Device device, unsigned least, unsigned most) { return lock(device, "graphics", most); }
int nvmlDeviceSetMemoryLockedClocks(Device device, unsigned least, unsigned most) { return lock(device, "memory", most); }
int nvmlDeviceResetGpuLockedClocks(Device device) { return lock(device, "graphics", 0); }
int nvmlDeviceResetMemoryLockedClocks(Device device) { return lock(device, "memory", 0); }

int nvmlDeviceGetSupportedEventTypes(Device device, uint64_t *types) { ANSWER(device, *types = CRITICAL_XID); }
int nvmlEventSetCreate(void **set) { *set = &set; return OK; }
int nvmlDeviceRegisterEvents(Device device, uint64_t types, void *set) { return OK; }

/* The number in `GPU.xid` is reported once. */
int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    for (Device device = 1; device <= GPUS; device++) {
        *event = (Event){device, CRITICAL_XID, get(device, "xid", 0)};
        if (event->data) return unlink(path(device, "xid")), OK;
    }
    return usleep(100000), TIMEOUT;
}
