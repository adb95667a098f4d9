/* Two cards of 16 GiB, with nvml.h's signatures. The file ./nvml holds the state of card 1:
   "JOB_PID OTHER_PID ECC_ERRORS XID LOST". Card 0 is always full, and someone else's. */
#include <stdio.h>

#define GIB (1ULL << 30)
enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15, WRONG_VERSION = 25 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { int *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;

static int cards[] = {0, 1};
static unsigned job, other, ecc, xid, lost;
static u64 registered;

static void refresh(void) {
    FILE *file = fopen("nvml", "r");
    if (!file) return;
    fscanf(file, "%u %u %u %u %u", &job, &other, &ecc, &xid, &lost);
    fclose(file);
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, int **card) { *card = cards + at; return SUCCESS; }
int nvmlEventSetCreate(void **set) { *set = &registered; return SUCCESS; }

int nvmlDeviceRegisterEvents(int *card, u64 types, u64 *set) {
    if (*card) *set = types;
    return SUCCESS;
}

int nvmlEventSetWait_v2(u64 *set, Event *event, unsigned milliseconds) {
    static unsigned delivered;
    if (*set != 8 || xid == delivered) return TIMEOUT;
    *event = (Event){cards + 1, 8, delivered = xid};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *card, unsigned *count, Process *out) {
    refresh();
    if (*card && lost) return GPU_IS_LOST;
    Process listed[2];
    unsigned n = 0, room = *count;
    if (!*card) listed[n++] = (Process){1, 16 * GIB};
    if (*card && job) listed[n++] = (Process){job, 3 * GIB};
    if (*card && other) listed[n++] = (Process){other, 8 * GIB};
    if ((*count = n) > room) return INSUFFICIENT_SIZE;
    while (n--) out[n] = listed[n];
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(int *card, Memory *memory) {
    if (memory->version != (sizeof(Memory) | 2 << 24)) return WRONG_VERSION;
    memory->total = 16 * GIB;
    memory->used = *card ? (job ? 3 * GIB : 0) + (other ? 8 * GIB : 0) : 16 * GIB;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(int *card, unsigned *rates) { rates[0] = 87; return SUCCESS; }

int nvmlDeviceGetTotalEccErrors(int *card, unsigned kind, unsigned counter, u64 *count) {
    *count = kind == 1 && counter == 0 ? ecc : 0; /* uncorrected, volatile */
    if (*card) fclose(fopen("nvml-opened", "w"));
    return SUCCESS;
}
