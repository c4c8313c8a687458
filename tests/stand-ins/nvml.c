/* A stand-in for libnvidia-ml.so.1, for the four GPUs of the demo machine a100-mig. The last is in MIG mode.
 *
 * With -DDRIVER=470, 535, 570 or 580 it has only the calls, fields and struct versions of that driver, as nvml.h 11.4,
 * 12.2, 12.8 and 13.0 declare them. Two things are not from those: its 535 is an early one, with 32-byte entries in the
 * _v3 lists, and its 580 has the flag for unrepairable memory of 13.1. Without DRIVER it has a small mix of calls.
 *
 * Files in the folder that NVML_STAND_IN names steer it:
 *   hang, crash, mismatch   how nvmlInit, and the next count of the GPUs, end
 *   unsupported             the serial, memory and row-remap calls are refused
 *   switched                the links lead to a switch, in place of pairing the GPUs
 *   lostN, remapN           GPU N is lost, or has a remapping pending
 *   errorN                  holds the error with which GPU N cannot be opened
 *   serialN, uuidN          hold GPU N's serial and UUID, which a process asks for only once
 *   short                   the last GPU is not counted
 *   failing                 the row-remap call fails
 *   recoveryN, fabricN      hold GPU N's recovery action, and the state of its fabric registration
 *   eccN, downN             hold GPU N's uncorrected errors, and how many of its links are down
 *   rowsN                   holds how many rows GPU N has remapped after uncorrected errors
 *   whole                   MIG mode is off
 *   processN                holds the pids of processes on GPU N. On the last GPU, they are on GPU instance 2
 *   busyN, throttleN        hold GPU N's utilisation in percent, and the bits of its throttle reasons
 *   loadsN                  holds pairs of a pid and its utilisation of GPU N in percent
 *   limitN, slowerN         hold GPU N's power limit in watts, and by how many MHz its clock has dropped
 *   mute, stall             the readings are refused, or never come
 *   gpm                     the GPUs have GPM, by which each GPU instance is busy for 10 times its id in percent
 *   xid                     holds "GPU XID INSTANCE"; delivered once. XID 0 is a double-bit ECC event
 *   deafN, eventlessN       GPU N cannot be registered for events, or has none
 *   no_set, no_wait         an event set cannot be created, or not be waited on
 *   open                    holds a device node, on which nvmlInit must get as far as an ioctl
 *   usedN                   holds the MiB in use on GPU N, or on each of its instances
 *   integrated              the GPUs have compute capability 12.1, and no memory of their own
 *   correctedN              holds GPU N's corrected errors
 * With DRIVER, these do too:
 *   graphicsN, mpsN         hold the pids of GPU N's graphics processes and MPS clients
 *   no_v2                   the _v2 lists of processes are not implemented
 *   modeN, generationN      hold GPU N's compute mode, and the generation of its PCIe link, of 4
 *   maskN, summaryN         hold the health of GPU N's fabric
 *   sramN                   holds how many of GPU N's uncorrected errors were in SRAM
 *   thresholdN              GPU N is over the SRAM threshold
 *   channelN, unrepairableN GPU N has a channel repair pending, or memory that cannot be repaired
 *   replaysN                holds the replays of each of GPU N's links
 *   licenceN                makes GPU N a vGPU, and holds 1 if it has a licence
 * The SRAM status is refused to a process that has NVML_UNPRIVILEGED set. Each request for GPU N's handle or remapped
 * rows makes `askedN`.
 * It writes its own process id to `pid`, and makes `sampledN` when the power of GPU N is read.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#ifndef DRIVER
#define DRIVER 0
#endif
/* Whether the library has what came with this driver. */
#define SINCE(driver) (!DRIVER || DRIVER >= (driver))

enum { NOT_IMPLEMENTED = 13, OTHER_VERSION = 25 };
enum { OK = 0, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15, MISMATCH = 18, UNKNOWN = 999 };
enum { GPUS = 4, MIG_PARENT = 3, LINKS = 12, WHOLE = -1, RECOVERY_FIELD = 230, SENT_FIELD = 138, RECEIVED_FIELD = 139, LONG_LONG = 3 };
typedef unsigned long long u64;

typedef struct { int gpu, instance; unsigned slices, mib; } Device;
typedef struct { char old_bus_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } PciInfo;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Device *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned engines[6], gpu_slices, compute_slices; u64 mib; } Attributes;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; } Field;
typedef struct { unsigned char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { unsigned id, status; double value; const char *texts[3]; } GpmMetric;
typedef struct { unsigned version, count; int *first, *second; GpmMetric metrics[1]; } GpmQuery;

static Device cards[GPUS] = {{0, WHOLE, 7, 40960}, {1, WHOLE, 7, 40960}, {2, WHOLE, 7, 40960}, {3, WHOLE, 7, 40960}};
/* Index 2 is a hole, as it is after an instance has been destroyed. */
static Device instances[] = {{3, 2, 3, 19968}, {3, 3, 2, 9856}, {3, WHOLE, 0, 0}, {3, 9, 1, 4864}, {3, 10, 1, 4864}};
static const unsigned buses[GPUS] = {0x1a, 0x1b, 0xb3, 0xb4}, minors[GPUS] = {1, 0, 3, 2};

static const char *path(const char *name, int number) {
    static _Thread_local char text[4096];
    int length = snprintf(text, sizeof text, "%s/%s", getenv("NVML_STAND_IN"), name);
    if (number >= 0) snprintf(text + length, sizeof text - length, "%d", number);
    return text;
}

static int has(const char *name, int number) { return access(path(name, number), F_OK) == 0; }

static const char *content(const char *name, int number) {
    static _Thread_local char text[256];
    FILE *file = fopen(path(name, number), "r");
    if (!file) return NULL;
    const char *line = fgets(text, sizeof text, file);
    fclose(file);
    text[strcspn(text, "\n")] = 0;
    return line;
}

static int held(const char *name, int number) {
    const char *text = content(name, number);
    return text ? atoi(text) : 0;
}

static void mark(const char *name, int number) { close(open(path(name, number), O_CREAT | O_WRONLY, 0644)); }

static int fate(void) {
    while (has("hang", -1)) pause();
    if (has("crash", -1)) raise(SIGKILL);
    return has("mismatch", -1) ? MISMATCH : OK;
}

static void note_question(int gpu) { if (DRIVER && !has("asked", gpu)) mark("asked", gpu); }

static int reach(const Device *device) { return has("lost", device->gpu) ? LOST : held("error", device->gpu); }

static u64 milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000ull + now.tv_nsec / 1000000;
}

static int reading(const Device *device) {
    while (has("stall", -1)) usleep(5000);
    return has("mute", -1) ? UNSUPPORTED : reach(device);
}

static void locate(int gpu, PciInfo *info) {
    memset(info, 0, sizeof *info);
    info->bus = buses[gpu];
    snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", buses[gpu]);
}

int nvmlInit_v2(void) {
    FILE *file = fopen(path("pid", -1), "w");
    if (file) fprintf(file, "%d\n", getpid()), fclose(file);
    const char *node = content("open", -1);
    if (node) {
        int descriptor = open(node, O_RDWR);
        if (descriptor < 0 || (ioctl(descriptor, _IO('F', 0)) < 0 && errno == EPERM)) return NO_PERMISSION;
    }
    /* Real libraries print too. */
    puts("stand-in: loaded");
    fflush(stdout);
    return fate();
}

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS - has("short", -1), fate(); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { return note_question(index), reach(*device = &cards[index]); }
int nvmlDeviceGetPciInfo_v3(Device *device, PciInfo *info) { return locate(device->gpu, info), reach(device); }
int nvmlDeviceGetMinorNumber(Device *device, unsigned *minor) { return *minor = minors[device->gpu], OK; }
int nvmlDeviceGetName(Device *device, char *name, unsigned size) { return snprintf(name, size, "NVIDIA A100 Stand-In"), OK; }

int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    return *minor = has("integrated", -1), *major = *minor ? 12 : 8, OK;
}

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    int is_card = device->instance == WHOLE;
    const char *chosen = is_card ? content("uuid", device->gpu) : NULL;
    if (chosen) return snprintf(uuid, size, "%s", chosen), OK;
    snprintf(uuid, size, "%s-%08d-aaaa-bbbb-cccc-dddddddddddd", is_card ? "GPU" : "MIG", is_card ? device->gpu : device->instance);
    return OK;
}

int nvmlDeviceGetSerial(Device *device, char *serial, unsigned size) {
    const char *chosen = content("serial", device->gpu);
    if (chosen) snprintf(serial, size, "%s", chosen);
    else snprintf(serial, size, "165000000000%d", device->gpu);
    return has("unsupported", -1) ? UNSUPPORTED : reach(device);
}

static int measure(Device *device, Memory *memory) {
    memory->total = (u64)device->mib << 20;
    memory->used = has("used", device->gpu) ? (u64)held("used", device->gpu) << 20 : has("process", device->gpu) ? 3ull << 30 : 0;
    memory->reserved = 0;
    memory->free = memory->total - memory->used;
    return has("unsupported", -1) || has("integrated", -1) ? UNSUPPORTED : OK;
}

#if SINCE(510)
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory *memory) {
    return DRIVER && memory->version != (sizeof *memory | 2 << 24) ? OTHER_VERSION : measure(device, memory);
}
#endif

int nvmlDeviceGetRemappedRows(Device *device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    note_question(device->gpu);
    *corrected = *failed = 0;
    *uncorrected = held("rows", device->gpu);
    *pending = has("remap", device->gpu);
    return has("unsupported", -1) ? UNSUPPORTED : has("failing", -1) ? UNKNOWN : reach(device);
}

int nvmlDeviceGetTotalEccErrors(Device *device, unsigned type, unsigned counter, u64 *count) {
    return *count = held(type == 0 && has("corrected", device->gpu) ? "corrected" : "ecc", device->gpu), OK;
}

#if SINCE(525)
int nvmlDeviceGetGpuFabricInfo(Device *device, Fabric *fabric) { return *fabric = (Fabric){.state = held("fabric", device->gpu)}, OK; }
#endif

int nvmlDeviceGetFieldValues(Device *device, int count, Field *field) {
    int is_traffic = field->id == SENT_FIELD || field->id == RECEIVED_FIELD;
    field->status = is_traffic ? reading(device) : field->id == RECOVERY_FIELD && SINCE(570) ? OK : UNSUPPORTED;
    field->value = is_traffic ? milliseconds() : (u64)held("recovery", device->gpu);
    if (is_traffic) field->type = LONG_LONG;
    return OK;
}

/* Lists the processes whose pids a file holds, in entries of this size. Each has 2 GiB. */
static int list(Device *device, const char *name, size_t size, unsigned *count, void *entries) {
    const char *pids = content(name, device->gpu);
    int is_divided = device->gpu == MIG_PARENT, length;
    unsigned room = *count, pid;
    for (*count = 0; pids && sscanf(pids, "%u%n", &pid, &length) == 1; pids += length, ++*count) {
        struct { Process process; u64 protected; } entry = {{pid, 2ull << 30, is_divided ? 2 : WHOLE, is_divided ? 0 : WHOLE}, 0};
        if (*count < room) memcpy((char *)entries + *count * size, &entry, size);
    }
    return room < *count ? TOO_SMALL : OK;
}

#define LIST(kind, version, name, size, error) \
    int nvmlDeviceGet##kind##RunningProcesses##version(Device *device, unsigned *count, void *entries) { \
        return (error) ?: list(device, name, size, count, entries); \
    }
#define LISTS(version, size, error) \
    LIST(Compute, version, "process", size, error) LIST(Graphics, version, "graphics", size, error) LIST(MPSCompute, version, "mps", size, error)

#if !DRIVER
LIST(Compute, _v3, "process", 24, OK)
#else
LISTS(, 16, OK)
LISTS(_v2, 24, has("no_v2", -1) ? NOT_IMPLEMENTED : OK)
#if SINCE(510)
LISTS(_v3, DRIVER == 535 ? 32 : 24, OK)
#endif
#endif

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    mark("sampled", device->gpu);
    return *milliwatts = 250500, reading(device);
}

int nvmlDeviceGetTotalEnergyConsumption(Device *device, u64 *millijoules) { return *millijoules = milliseconds() * 250, reading(device); }
int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *celsius) { return *celsius = 61, reading(device); }
int nvmlDeviceGetPowerManagementLimit(Device *device, unsigned *milliwatts) {
    return *milliwatts = 1000 * held("limit", device->gpu), *milliwatts ? OK : UNSUPPORTED;
}

int nvmlDeviceGetClockInfo(Device *device, unsigned clock, unsigned *mhz) { return *mhz = clock == 2 ? 1215 : 1410 - held("slower", device->gpu), reading(device); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, u64 *bits) { return *bits = held("throttle", device->gpu), reading(device); }
int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) { return rates[0] = rates[1] = held("busy", device->gpu), reading(device); }

typedef struct { unsigned pid; u64 time; unsigned sm, others[3]; } ProcessLoad;

int nvmlDeviceGetProcessUtilization(Device *device, ProcessLoad *loads, unsigned *count, u64 since) {
    const char *pairs = content("loads", device->gpu);
    unsigned room = loads ? *count : 0, pid, percent;
    int length;
    if (!pairs) return UNSUPPORTED;
    for (*count = 0; sscanf(pairs, "%u %u%n", &pid, &percent, &length) == 2; pairs += length, ++*count)
        if (*count < room) loads[*count] = (ProcessLoad){pid, since + 1, percent};
    return room < *count ? TOO_SMALL : OK;
}

/* nvitop, which the benchmark runs, prints an error for each of these that is absent. */
#define REFUSED(name) int name(void) { return UNSUPPORTED; }
#if !DRIVER
REFUSED(nvmlDeviceGetComputeMode)
REFUSED(nvmlDeviceGetGraphicsRunningProcesses_v3)
#endif
REFUSED(nvmlDeviceGetDecoderUtilization)
REFUSED(nvmlDeviceGetDisplayActive)
REFUSED(nvmlDeviceGetDriverModel)
REFUSED(nvmlDeviceGetEncoderUtilization)
REFUSED(nvmlDeviceGetFanSpeed)
REFUSED(nvmlDeviceGetPerformanceState)
REFUSED(nvmlDeviceGetPersistenceMode)
REFUSED(nvmlSystemGetCudaDriverVersion)
REFUSED(nvmlSystemGetDriverVersion)

#if SINCE(520)
int nvmlGpmQueryDeviceSupport(Device *device, unsigned support[2]) { return support[1] = has("gpm", -1), OK; }
int nvmlGpmSampleAlloc(int **sample) { return *sample = malloc(sizeof **sample), OK; }
int nvmlGpmSampleFree(int *sample) { return free(sample), OK; }
int nvmlGpmSampleGet(Device *device, int *sample) { return *sample = held("busy", device->gpu), OK; }
int nvmlGpmMigSampleGet(Device *device, unsigned instance, int *sample) { return *sample = 10 * instance, OK; }

int nvmlGpmMetricsGet(GpmQuery *query) {
    GpmMetric *metric = query->metrics;
    for (unsigned at = 0; at < query->count; at++) metric[at] = (GpmMetric){metric[at].id, OK, *query->second, {"", "", ""}};
    return OK;
}
#endif

int nvmlDeviceGetNvLinkState(Device *device, unsigned link, unsigned *active) {
    *active = link >= held("down", device->gpu);
    return link < LINKS ? OK : UNSUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Device *device, unsigned link, unsigned *type) { return *type = has("switched", -1) ? 2 : 0, OK; }
/* Bridges pair the GPUs across the sockets, so that a link is the only reason to choose a pair. */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *device, unsigned link, PciInfo *info) { return locate(device->gpu ^ 2, info), OK; }
int nvmlDeviceGetP2PStatus(Device *one, Device *other, unsigned capability, unsigned *status) { return *status = 0, OK; }

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) { return *current = *pending = device->gpu == MIG_PARENT && !has("whole", -1), OK; }
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) { return *id = device->instance, OK; }
int nvmlDeviceGetComputeInstanceId(Device *device, unsigned *id) { return *id = 0, OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device *parent, unsigned index, Device **device) {
    if (index >= sizeof instances / sizeof *instances || instances[index].instance == WHOLE) return NOT_FOUND;
    return *device = &instances[index], OK;
}

int nvmlDeviceGetAttributes_v2(Device *device, Attributes *attributes) {
    return *attributes = (Attributes){{0}, device->slices, device->slices, device->mib}, OK;
}

int nvmlEventSetCreate(void **set) { return *set = cards, has("no_set", -1) ? UNKNOWN : OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceGetSupportedEventTypes(Device *device, u64 *types) { return *types = has("eventless", device->gpu) ? 0 : 0x2 | 0x8, OK; }
int nvmlDeviceRegisterEvents(Device *device, u64 types, void *set) { return has("deaf", device->gpu) ? LOST : OK; }

/* It sleeps until the folder changes, since the real call costs nothing while it waits. */
int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout) {
    static struct pollfd folder = {-1, POLLIN, 0};
    char changes[4096];
    if (has("no_wait", -1)) return UNKNOWN;
    if (folder.fd < 0) inotify_add_watch(folder.fd = inotify_init1(IN_NONBLOCK), path("", -1), IN_CLOSE_WRITE | IN_MOVED_TO);
    for (unsigned waited = 0; waited < timeout; waited += poll(&folder, 1, 100) ? 1 : 100) {
        while (read(folder.fd, changes, sizeof changes) > 0) {}
        const char *line = content("xid", -1);
        int gpu, xid, instance;
        if (line && sscanf(line, "%d %d %d", &gpu, &xid, &instance) == 3) {
            *event = (Event){&cards[gpu], xid ? 0x8 : 0x2, xid, instance, WHOLE};
            return unlink(path("xid", -1)), OK;
        }
    }
    return TIMEOUT;
}

#if DRIVER
typedef struct { unsigned code, is_licensed; char texts[256]; unsigned is_enabled, expiry[4]; } Feature;
typedef struct { int is_supported; unsigned count; Feature features[3]; } Features;
typedef struct { unsigned version; unsigned char cluster[16]; unsigned status, clique; unsigned char state; unsigned mask; } Fabric2;
typedef struct { Fabric2 start; unsigned char summary; } Fabric3;
typedef struct { unsigned version; u64 lifetime[3], parity, secded, corrected, buckets[5]; unsigned is_over; } Sram;
typedef struct { unsigned version, channel, tpc; } Repairs;
enum { DRAM = 2, SRAM = 7 };

int nvmlDeviceGetComputeMode(Device *device, unsigned *mode) { return *mode = held("mode", device->gpu), OK; }
int nvmlDeviceGetVirtualizationMode(Device *device, unsigned *mode) { return *mode = has("licence", device->gpu) ? 2 : 0, OK; }
int nvmlDeviceGetCurrPcieLinkGeneration(Device *device, unsigned *now) { return *now = held("generation", device->gpu) ?: 4, OK; }
int nvmlDeviceGetMaxPcieLinkGeneration(Device *device, unsigned *best) { return *best = 4, OK; }

int nvmlDeviceGetMemoryInfo(Device *device, u64 sizes[3]) {
    Memory memory;
    int status = measure(device, &memory);
    return sizes[0] = memory.total, sizes[1] = memory.free, sizes[2] = memory.used, status;
}

int nvmlDeviceGetMemoryErrorCounter(Device *device, unsigned type, unsigned counter, unsigned place, u64 *count) {
    int in_sram = held("sram", device->gpu);
    *count = place == SRAM ? in_sram : held("ecc", device->gpu) - in_sram;
    return place == SRAM || place == DRAM ? OK : UNSUPPORTED;
}

int nvmlDeviceGetNvLinkErrorCounter(Device *device, unsigned link, unsigned counter, u64 *count) {
    return *count = counter == 0 ? held("replays", device->gpu) : 0, OK;
}

int nvmlDeviceGetGridLicensableFeatures_v4(Device *device, Features *features) {
    return *features = (Features){1, 1, {{.code = 4, .is_licensed = held("licence", device->gpu), .is_enabled = 1}}}, OK;
}

#if SINCE(535)
REFUSED(nvmlDeviceGetConfComputeMemSizeInfo)
#endif

#if SINCE(550)
REFUSED(nvmlDeviceGetNumaNodeId)
REFUSED(nvmlDeviceGetRunningProcessDetailList)

int nvmlDeviceGetGpuFabricInfoV(Device *device, Fabric2 *fabric) {
    if (SINCE(580) && fabric->version == (sizeof(Fabric3) | 3 << 24)) ((Fabric3 *)fabric)->summary = held("summary", device->gpu);
    else if (fabric->version != (sizeof *fabric | 2 << 24)) return OTHER_VERSION;
    return *fabric = (Fabric2){fabric->version, .state = held("fabric", device->gpu), .mask = held("mask", device->gpu)}, OK;
}

int nvmlDeviceGetSramEccErrorStatus(Device *device, Sram *sram) {
    if (sram->version != (sizeof *sram | 1 << 24)) return OTHER_VERSION;
    if (getenv("NVML_UNPRIVILEGED")) return NO_PERMISSION;
    return *sram = (Sram){sram->version, .secded = held("sram", device->gpu), .is_over = has("threshold", device->gpu)}, OK;
}
#endif

#if SINCE(580)
int nvmlDeviceGetUnrepairableMemoryFlag_v1(Device *device, unsigned *flag) { return *flag = has("unrepairable", device->gpu), OK; }

int nvmlDeviceGetRepairStatus(Device *device, Repairs *repairs) {
    if (repairs->version != (sizeof *repairs | 1 << 24)) return OTHER_VERSION;
    return *repairs = (Repairs){repairs->version, has("channel", device->gpu), 0}, OK;
}
#endif
#endif
