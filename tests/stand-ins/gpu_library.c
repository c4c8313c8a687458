/* A stand-in for the calls of libcuda and libamdhip64 that the self-tests make. Its GPUs have a few MiB of the host's
 * memory, and run the real PTX, which ptx-to-c has turned into kernels.inc.
 *
 * GPU_STAND_IN lists faults, as in "0000:18:00.0=flip 0000:2a:00.0=slow". A partition's address is "only".
 * With -DWITH_HEADER the compiler checks each CUDA call against the real cuda.h. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef WITH_HEADER
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
#endif

struct place {
    uint32_t block, blocks, thread, threads, sm;
};
#include "kernels.inc"

enum { OK = 0, NO_MEMORY = 2, NO_DEVICE = 100, ECC = 214, NO_PEER_ACCESS = 217, NOT_FOUND = 500, NOT_READY = 802 };
enum { MOST = 64, SMS = 2, MEMORY = 3 << 20 };

static struct gpu {
    char address[32];
    uint64_t peers;
} gpus[MOST] = {{"only"}}, *current;
static int count = 1;

static int has(const struct gpu *gpu, const char *fault) {
    char entry[64];
    snprintf(entry, sizeof entry, "%s=%s", gpu->address, fault);
    const char *faults = getenv("GPU_STAND_IN");
    return faults && strstr(faults, entry);
}

static int visible(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: getenv("ROCR_VISIBLE_DEVICES") ?: "";
    int entries = *list != 0;
    for (; *list; list++) entries += *list == ',';
    return entries;
}

static CUresult copy(void *to, const void *from, size_t bytes, int flips) {
    memcpy(to, from, bytes);
    if (flips && bytes > 65536) ((char *)to)[bytes / 2] ^= 4;
    if (has(current, "slow")) usleep(20000);
    return OK;
}

CUresult cuInit(unsigned flags) {
    printf("a line of the library's own");
    fflush(stdout);
    return visible() ? OK : NO_DEVICE;
}

CUresult cuDeviceGetCount(int *answer) { return *answer = visible(), OK; }

CUresult cuDeviceGetByPCIBusId(CUdevice *device, const char *address) {
    if (count > visible()) return NO_DEVICE;
    snprintf(gpus[count].address, sizeof gpus->address, "%s", address);
    return *device = count++, OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return *context = (CUcontext)&gpus[device], has(&gpus[device], "early") ? NOT_READY : OK;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = (struct gpu *)context, OK; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return *value = attribute == 16 ? SMS : 0, OK;
}

CUresult cuMemGetInfo_v2(size_t *unused, size_t *total) { return *unused = *total = MEMORY, OK; }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    if (has(current, "full")) return NO_MEMORY;
    return *address = (CUdeviceptr)malloc(bytes), OK;
}

CUresult cuMemFree_v2(CUdeviceptr address) { return free((void *)address), OK; }
CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) { return *start = malloc(bytes), OK; }
CUresult cuMemFreeHost(void *start) { return free(start), OK; }

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes) {
    return copy((void *)to, from, bytes, has(current, "link"));
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) { return copy(to, (void *)from, bytes, 0); }
CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return copy((void *)to, (void *)from, bytes, 0); }

CUresult cuDeviceCanAccessPeer(int *answer, CUdevice device, CUdevice peer) {
    return *answer = !has(&gpus[device], "apart"), OK;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    return current->peers |= 1ull << ((struct gpu *)peer - gpus), OK;
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t bytes) {
    if (!(((struct gpu *)source)->peers >> ((struct gpu *)target - gpus) & 1)) return NO_PEER_ACCESS;
    return copy((void *)to, (void *)from, bytes, has((struct gpu *)target, "peer"));
}

CUresult cuCtxSynchronize(void) {
    while (has(current, "hang")) pause();
    return has(current, "ecc") ? ECC : OK;
}

CUresult cuModuleLoadData(CUmodule *module, const void *text) { return strstr(text, ".entry") ? OK : NOT_FOUND; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (!strcmp(name, "sweep")) return *function = (CUfunction)sweep, OK;
    if (!strcmp(name, "compute")) return *function = (CUfunction)compute, OK;
    return NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    void (*kernel)(struct place, void **) = (void *)function;
    uint64_t *first = *(uint64_t **)arguments[0];
    if (kernel == sweep && has(current, "crash")) abort();
    if (kernel == sweep && has(current, "flip")) first[777] ^= 1ull << 33;

    for (uint32_t block = 0; block < blocks; block++) {
        /* A bad SM sees another answer than its fellows do. */
        int errs = kernel == compute && block % SMS == 1 && has(current, "sm");
        first[9] ^= errs;
        for (uint32_t thread = 0; thread < threads; thread++)
            kernel((struct place){block, blocks, thread, threads, block % SMS}, arguments);
        first[9] ^= errs;
    }
    if (kernel == compute) usleep(50000);
    return OK;
}

int hipInit(unsigned flags) { return cuInit(flags); }
int hipGetDeviceCount(int *answer) { return cuDeviceGetCount(answer); }
int hipDeviceGetByPCIBusId(int *device, const char *address) { return cuDeviceGetByPCIBusId(device, address); }
int hipDeviceGetAttribute(int *value, int attribute, int device) { return *value = 0, OK; }
int hipSetDevice(int device) { return current = &gpus[device], OK; }
int hipMemGetInfo(size_t *unused, size_t *total) { return cuMemGetInfo_v2(unused, total); }
int hipMalloc(void **start, size_t bytes) { return cuMemAlloc_v2((CUdeviceptr *)start, bytes); }
int hipFree(void *start) { return cuMemFreeHost(start); }
int hipHostMalloc(void **start, size_t bytes, unsigned flags) { return cuMemHostAlloc(start, bytes, flags); }
int hipHostFree(void *start) { return cuMemFreeHost(start); }
int hipMemcpyHtoD(void *to, void *from, size_t bytes) { return copy(to, from, bytes, has(current, "link")); }
int hipMemcpyDtoH(void *to, void *from, size_t bytes) { return copy(to, from, bytes, 0); }
int hipMemcpyDtoD(void *to, void *from, size_t bytes) { return copy(to, from, bytes, 0); }
int hipDeviceCanAccessPeer(int *answer, int device, int peer) { return cuDeviceCanAccessPeer(answer, device, peer); }
int hipDeviceEnablePeerAccess(int peer, unsigned flags) { return cuCtxEnablePeerAccess((CUcontext)&gpus[peer], flags); }
int hipDeviceSynchronize(void) { return cuCtxSynchronize(); }

int hipMemcpyPeer(void *to, int target, const void *from, int source, size_t bytes) {
    return cuMemcpyPeer((CUdeviceptr)to, (CUcontext)&gpus[target], (CUdeviceptr)from, (CUcontext)&gpus[source], bytes);
}
